"""The matmul, for floats and for every quantised format. Weights become floats only on the chip, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from infercore.models import MlpSpec
from infercore_torch.kernels import tuning
from infercore_torch.kernels.activation import activate, activated, up_factor
from infercore_torch.kernels.overlap import await_inputs, prefetch
from infercore_torch.kernels.unpacking import levels, read
from infercore_torch.matmul import Routing
from infercore_torch.planes import FLOATS, INT4, PlanarMatrix


class TiledMatmul:
    """What `Kernels.matmul` returns. It leaves floats to cuBLAS, but for experts and the fewest rows.

    In the kernel, `inputs` counts any padding and `x_width` does not, and each row of `x` serves `copies` pairs.
    """

    def __init__(self, chip: tuning.Chip, matrix: PlanarMatrix, bias: Tensor | None, mlp: MlpSpec | None) -> None:
        scheme, (low, high, scales, *rest) = matrix.scheme, matrix.planes
        self._matrix, self._bias, self._mlp, self._chip = matrix, bias, mlp, chip
        self._outputs, self._bits = len(matrix) // matrix.experts, scheme.bits or 8 * low.itemsize
        if scheme is not FLOATS:
            low, high = low.view(torch.uint16), None if high is None else high.view(torch.uint16)
        if scheme is INT4 and scales is not None:  # only loads of four bytes or more can be made ahead of their use
            scales = scales.view(torch.int32 if scales.itemsize == 2 else torch.int64)
        self._arrivals = torch.zeros(2 * self._chip.processors, dtype=torch.int32, device=low.device)
        self._tensors = self._arrivals, bias, low, high, scales, *rest
        table = bytes(level + 128 for level in scheme.levels)
        self._format = {
            "outputs": self._outputs,
            "inputs": low.shape[1] * scheme.places,
            "x_width": matrix.columns,
            "bits": self._bits,
            "places": scheme.places,
            "run": scheme.run,
            "size": scheme.size,
            "group": scheme.group,
            "zero": 128 if table else scheme.zero,
            "early_levels": int.from_bytes(table[:8], "little"),
            "late_levels": int.from_bytes(table[8:], "little"),
            "has_offsets": scheme is INT4,
            "activation": mlp and mlp.activation,
            "gated": mlp is not None and mlp.gated,
        }

    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if routing is None and self._matrix.scheme is FLOATS and (len(x) >= self._chip.cublas_rows or x.itemsize == 4):
            result = functional.linear(x, self._matrix.planes.low, self._bias)
            return result if self._mlp is None else activate(self._chip, result, self._mlp)
        return self.launch(x, routing)

    def launch(self, x: Tensor, routing: Routing | None = None, tiles: tuning.MatmulTiles | None = None) -> Tensor:
        """Run the kernel, with other `tiles` than its own if they are given."""
        rows, experts, members = len(x), None, None
        if routing is not None:
            rows, (experts, members) = routing.chosen.numel(), routing.tiles or (routing.chosen.view(-1), None)
        own_rows = rows if experts is None else 1 if members is None else members.shape[1]
        sizes = own_rows, 0 if experts is None else len(experts), self._outputs, x.shape[1]
        tiles = tiles or tuning.matmul_tiles(self._chip, *sizes, self._bits, x.itemsize)
        row_tiles = triton.cdiv(rows, tiles.row_block) if experts is None else len(experts)
        grid = row_tiles, triton.cdiv(self._outputs, tiles.output_block), tiles.splits
        result, partials = x.new_empty(rows, self._outputs if self._mlp is None else self._mlp.size), None
        if tiles.splits > 1:
            assert grid[0] * grid[1] <= len(self._arrivals)
            partials = x.new_empty((*grid, tiles.row_block, tiles.output_block), dtype=torch.float32)
        options = self._format | tiles._asdict() | self._chip.launch_options
        _multiply[grid](x, result, partials, experts, members, rows, *self._tensors, copies=rows // len(x), **options)
        return result


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    result: tl.tensor,
    partials: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    rows: tl.int32,
    arrivals: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    minimum_scales: tl.tensor,
    minimums: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    x_width: tl.constexpr,
    bits: tl.constexpr,
    places: tl.constexpr,
    run: tl.constexpr,
    size: tl.constexpr,
    group: tl.constexpr,
    zero: tl.constexpr,
    early_levels: tl.constexpr,
    late_levels: tl.constexpr,
    has_offsets: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    copies: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    depth: tl.constexpr,
    slices: tl.constexpr,
    splits: tl.constexpr,
    early_lines: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    width: tl.constexpr = depth // places
    steps: tl.constexpr = (inputs + depth * slices * splits - 1) // (depth * slices * splits)
    is_ragged: tl.constexpr = steps * depth * slices * splits != x_width
    # With `gated`, a tile has each gate's output beside its up projection's, so that it can multiply them.
    row_tile, output_tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lanes = output_tile * output_block + tl.arange(0, output_block)
    if outputs % output_block != 0:
        lanes = tl.minimum(lanes, outputs - 1)  # past the end it reads the last row again, and so needs no mask
    own = (lanes // 2 + lanes % 2 * (outputs // 2) if gated else lanes).to(tl.int64)[:, None]
    first = split * (steps * slices)
    if overlaps and early_lines > 0 and experts is None:
        line: tl.constexpr = 1024 // low.dtype.element_ty.primitive_bitwidth
        ahead = tl.minimum(first * width + tl.arange(0, early_lines) * line, inputs // places - 1)
        prefetch(low + own * (inputs // places) + ahead)
    await_inputs(overlaps)
    if experts is not None:
        expert = tl.load(experts + row_tile)
        if expert < 0:
            return
        own += expert.to(tl.int64) * outputs
    row = row_tile * row_block + tl.arange(0, row_block)
    if members is not None:
        row = tl.load(members + row)
    is_row, row = row < rows, row.to(tl.int64)
    words = tl.arange(0, width)  # `columns` has the input at each word's first place, as `Planes.of` deals them
    columns = words if places == 1 else words // run * (run * places) + words % run
    columns = tl.max_contiguous(tl.multiple_of(columns, run), width if places == 1 else run)
    if slices > 1:
        first += tl.arange(0, slices)[:, None, None]
        total = tl.zeros((slices, output_block, row_block), tl.float32)
    else:
        total = tl.zeros((output_block, row_block), tl.float32)
    dtype: tl.constexpr = x.dtype.element_ty
    for step in range(steps):
        block = first + step * slices
        tile = read(low, own, block, inputs, places, depth, width, is_ragged)
        upper = None
        if high is not None:
            upper = read(high, own, block, inputs, 16 // (bits - 4), depth, width, is_ragged)
            upper = upper >> (words * (4 * (bits - 4)) % 16).to(tl.uint16) << 4
        if size > 0:
            scale = read(scales, own, block, inputs, size, depth, width, is_ragged)
        if has_offsets:
            half: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
            offset = (scale >> dtype.primitive_bitwidth).to(half).to(dtype, bitcast=True)
            scale = scale.to(half).to(dtype, bitcast=True)
        elif size > 0:
            if scale.dtype == tl.uint8:
                scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
            scale = scale.to(tl.float32)
            if factors is not None:
                scale *= read(factors, own, block, inputs, group, depth, width, is_ragged).to(tl.float32)
            if minimums is not None:
                offset = -read(minimum_scales, own, block, inputs, size, depth, width, is_ragged).to(tl.float32)
                offset *= read(minimums, own, block, inputs, group, depth, width, is_ragged).to(tl.float32)
        for place in tl.static_range(places):
            weights = tile if bits >= 16 else levels(tile, upper, place, bits, zero, early_levels, late_levels, dtype)
            if has_offsets or minimums is not None:
                weights = tl.fma(weights, scale.to(dtype), offset.to(dtype))
            elif size > 0:
                weights *= scale.to(dtype)
            column = block * depth + place * run + columns[:, None]
            mask = is_row & (column < x_width) if is_ragged else is_row
            values = tl.load(x + row // copies * x_width + column, mask, 0.0)
            # It computes the transpose, because tensor cores take only their first operand from registers.
            total = tl.dot(weights, values, total, input_precision="ieee")
    if slices > 1:
        total = tl.sum(total, 0)
    if splits > 1:  # the last to arrive adds all the sums in one order, so the result never depends on which that is
        index = row_tile * tl.num_programs(1) + output_tile
        cells = tl.arange(0, output_block)[:, None] + tl.arange(0, row_block) * output_block
        shares = partials + index * (splits * output_block * row_block) + cells
        tl.store(shares + split * (output_block * row_block), total, is_row)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + index, 1) < splits - 1:
            return
        tl.store(arrivals + index, 0)
        total = tl.zeros((output_block, row_block), tl.float32)
        for other in tl.static_range(splits):
            total += tl.load(shares + other * (output_block * row_block), is_row, 0.0, cache_modifier=".cg")
    if bits == 8 and size == 0:
        total *= tl.load(scales + own).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + own).to(tl.float32)
    if gated:
        gate, up = tl.split(tl.permute(tl.reshape(total, (output_block // 2, 2, row_block)), (0, 2, 1)))
        total = activated(gate, activation) * up_factor(up, activation)
    elif activation is not None:
        total = activated(total, activation)
    kept: tl.constexpr = outputs // 2 if gated else outputs
    output = output_tile * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(result + row * kept + output, total.to(result.dtype.element_ty), is_row & (output < kept))
