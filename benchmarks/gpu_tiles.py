"""Times the torch engine's Triton matmul with other tiles than `kernels/tuning.py` chooses, and beside torch's own.

Each call follows a norm in a CUDA graph, as in a decoding step, and reads weights that are not in the L2 cache.

Run it from the repository's root, on a GPU with nothing else running: python -m benchmarks.gpu_tiles
"""

import argparse
import itertools
import multiprocessing
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from infercore.models import MlpSpec, NormSpec
from infercore_torch.ggml import SCHEMES, Fields
from infercore_torch.kernels import tuning
from infercore_torch.kernels.fused import Fused
from infercore_torch.kernels.tuning import Chip, MatmulTiles
from infercore_torch.paged.graphs import Recorder
from infercore_torch.planes import FLOATS, INT4, INT8, PlanarMatrix, Planes
from infercore_torch.precision import GROUP
from infercore_torch.weights import Norm

SHAPES = {"qkv": (6144, 4096), "attention_out": (4096, 4096), "mlp_in": (28672, 4096), "mlp_out": (4096, 14336)}
"""Llama-3-8B's."""
FORMATS = {"bfloat16": FLOATS, "int8": INT8, "int4": INT4, "Q4_K": SCHEMES["Q4_K"]}
_BEYOND_THE_CACHE = 160e6
_REPLAYS = 4
_floats = partial(torch.rand, dtype=torch.bfloat16, device="cuda")
_bytes = partial(torch.randint, dtype=torch.uint8, device="cuda")


@dataclass(frozen=True)
class Case:
    format: str
    matrix: str
    rows: int

    def __str__(self) -> str:
        return f"{self.format} {self.matrix} {self.rows}"

    def candidates(self) -> list[MatmulTiles]:
        """The chosen tiles, and then those that differ from them by a step in one or two ways."""
        (outputs, inputs), chip = SHAPES[self.matrix], _chip()
        own = tuning.matmul_tiles(chip, self.rows, 0, outputs, inputs, FORMATS[self.format].bits or 16, 2)
        found = [own]
        for _ in range(2):
            found += [other for each in found for other in _neighbours(each)]

        def fits(tiles: MatmulTiles) -> bool:
            programs = -(-self.rows // tiles.row_block) * (outputs // tiles.output_block)
            is_sound = tiles.depth >= 64 and tiles.output_block >= 16 and 1 <= tiles.num_warps <= 8
            return is_sound and (tiles.splits == 1 or (tiles.splits > 1 and programs <= 2 * chip.processors))

        return [each for each in dict.fromkeys(found) if each.num_stages > 1 and fits(each)]


def _chip() -> Chip:
    return Chip.of(torch.device("cuda"), is_experimental=True)


def _neighbours(tiles: MatmulTiles) -> list[MatmulTiles]:
    changes: list[dict[str, Any]] = [{"num_stages": tiles.num_stages + 1}, {"num_stages": tiles.num_stages - 1}]
    across = ("slices", "num_warps") if tiles.slices > 1 else ("splits",)
    wider = ("output_block",) if tiles.slices > 1 else ("output_block", "num_warps")
    for names, factor in itertools.product((("depth",), across, wider), (0.5, 2)):
        changes.append({name: int(getattr(tiles, name) * factor) for name in names})
    return [tiles._replace(**change) for change in changes]


def _matrix(name: str, outputs: int, inputs: int) -> PlanarMatrix:
    scheme = FORMATS[name]
    if scheme is FLOATS:
        return PlanarMatrix(scheme, Planes(_floats(outputs, inputs) - 0.5), inputs)
    if scheme.split is None:
        scales = _floats(outputs, 1 if scheme is INT8 else 2 * inputs // GROUP)
        fields = Fields(_bytes(2**scheme.bits, (outputs, inputs)), scales)
    else:  # no two such bytes are a float16 that is not finite
        blocks = scheme.split(_bytes(64, (outputs * inputs // scheme.size, 144)))
        fields = Fields._make(None if each is None else each.reshape(outputs, -1).contiguous() for each in blocks)
    return PlanarMatrix(scheme, Planes.of(scheme, fields), inputs)


@lru_cache(1)
def _copies(name: str, matrix: str) -> tuple[list[PlanarMatrix], int]:
    """Return matrices that together outgrow the cache, and the bytes of each."""
    size = sum(each.nbytes for each in _matrix(name, *SHAPES[matrix]).planes if each is not None)
    return [_matrix(name, *SHAPES[matrix]) for _ in range(int(_BEYOND_THE_CACHE / size) + 2)], size


def _calls(case: Case, tiles: MatmulTiles | None) -> list[Callable[[Tensor], Tensor]]:
    """Without `tiles`, they are torch's own, with our activation after them."""
    (outputs, inputs), matrices = SHAPES[case.matrix], _copies(case.format, case.matrix)[0]
    fused = Fused(_chip())
    mlp = MlpSpec(size=outputs // 2, activation="silu", gated=True) if case.matrix == "mlp_in" else None
    if tiles is not None:
        return [partial(fused.matmul(each, None, mlp).launch, tiles=tiles) for each in matrices]

    def multiply(weights: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        result = torch._weight_int4pack_mm(x, weights, GROUP, scales) if case.format == "int4" else x @ weights.T
        return result if mlp is None else fused.activate(result, mlp)

    lows = [each.planes.low for each in matrices]
    weights = [torch._convert_weight_to_int4pack(each, 8) for each in lows] if case.format == "int4" else lows
    return [partial(multiply, each, _floats(inputs // GROUP, outputs, 2)) for each in weights]


def _compile(work: tuple[Case, MatmulTiles]) -> bool:
    """Leave the kernel in Triton's cache on disk, and return whether it fits the GPU."""
    case, tiles = work
    try:
        _calls(case, tiles)[0](_floats(case.rows, SHAPES[case.matrix][1]))
    except OutOfResources:
        return False
    return True


def _microseconds(case: Case, tiles: MatmulTiles | None) -> float:
    calls, residual = _calls(case, tiles), _floats(case.rows, SHAPES[case.matrix][1]).float()
    fused = Fused(_chip())
    norm = Norm(NormSpec("rms", 1e-5), torch.ones_like(residual[0]), None, torch.bfloat16)

    def step() -> Tensor:
        return [call(fused.add_norm(residual, None, norm)) for call in calls].pop()

    replay = Recorder(residual.device).record(step)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in itertools.pairwise(marks))) * 1e3 / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", default="", metavar="PATTERN", help="a regex for names such as 'int4 mlp_out 64'")
    parser.add_argument("--chosen", action="store_true", help="try no other tiles")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device.")
    every = itertools.starmap(Case, itertools.product(FORMATS, SHAPES, (1, 16, 64)))
    cases = [each for each in every if re.search(options.cases, str(each))]
    work = [(case, tiles) for case in cases for tiles in case.candidates()[: 1 if options.chosen else None]]
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 12)) as pool:
        work = list(itertools.compress(work, pool.map(_compile, work, 4)))
    print("| Matmul | Chosen, µs | TB/s | torch's, µs | Best, µs | Its " + ", ".join(MatmulTiles._fields) + " |")
    print("|---" * 6 + "|")
    for case, own in itertools.groupby(work, lambda each: each[0]):
        times = [(_microseconds(case, tiles), tiles) for _, tiles in own]
        peer = f"{_microseconds(case, None):.1f}" if case.format in ("bfloat16", "int4") else ""
        (best, tiles), chosen, size = min(times), times[0][0], _copies(case.format, case.matrix)[1]
        print(
            f"| {case} | {chosen:.1f} | {size / chosen / 1e6:.2f} | {peer} | {best:.1f} | {tuple(tiles)} |", flush=True
        )


if __name__ == "__main__":
    main()
