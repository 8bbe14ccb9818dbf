"""Which tiles each kernel takes. They follow from the chip's limits and the compiled code, and none has been timed."""

from typing import Any, NamedTuple

import torch
import triton

SMALLEST_DOT = 16
WIDE_HEAD = 256
"""Beyond this size of head, a program has room for fewer queries."""


class Chip(NamedTuple):
    """What the kernels may use of a GPU.

    Attributes:
        overlaps: Whether they use programmatic dependent launch.
        is_roomy: Whether a program may take 200 KB of shared memory, and not 99.
        cublas_rows: From so many rows on, cuBLAS multiplies by 16-bit floats.
    """

    processors: int
    overlaps: bool = False
    is_roomy: bool = False
    cublas_rows: int = 1

    @classmethod
    def of(cls, device: torch.device, *, is_experimental: bool) -> "Chip":
        if device.type != "cuda":
            return cls(4, cublas_rows=1 + is_experimental)
        found: Any = torch.cuda.get_device_properties(device)
        if not is_experimental:
            return cls(found.multi_processor_count)
        return cls(found.multi_processor_count, found.major >= 9, found.shared_memory_per_block_optin > 200 << 10, 2)

    @property
    def launch_options(self) -> dict[str, bool]:
        """For a kernel that calls `await_inputs`."""
        return {"overlaps": self.overlaps, "launch_pdl": self.overlaps}


class MatmulTiles(NamedTuple):
    """A program takes `row_block` rows and `output_block` outputs, and `depth` inputs at a time.

    Attributes:
        slices: Among how many of its warps it divides the inputs, so that a few rows keep them all busy.
        splits: Among how many programs they are divided. The last to finish adds up their sums, in order.
        early_lines: How many cache lines of each output's weights are fetched before the inputs are ready.
    """

    row_block: int
    output_block: int
    depth: int
    slices: int
    splits: int
    num_warps: int
    num_stages: int
    early_lines: int = 0


class AttentionTiles(NamedTuple):
    key_block: int
    num_warps: int
    num_stages: int


def expert_rows(mean: float) -> int:
    """Return the rows of a grouped matmul's tile, for experts that have so many positions on average."""
    rows: int = min(max(triton.next_power_of_2(int(2 * mean)), 8), 128)
    return rows


def matmul_tiles(
    chip: Chip, rows: int, groups: int, outputs: int, inputs: int, bits: int, itemsize: int
) -> MatmulTiles:
    """With `groups`, it is a grouped matmul, and each of them has `rows`. `itemsize` is that of the inputs."""
    row_block = min(triton.next_power_of_2(rows), 128)
    if itemsize == 4:  # float32 has no tensor cores to feed, and twice the bytes
        return MatmulTiles(row_block if groups else min(row_block, 32), 32, 64, 1, 1, 4, 2)
    line = 256 if bits < 8 else 1024 // bits  # the weights in 128 bytes
    if row_block <= 8:
        depth = max(min(line * (2 if row_block <= 2 else 1), triton.next_power_of_2(inputs) // 4), 64)
        return MatmulTiles(row_block, 16, depth, 4, 1, 4, 3, 8)
    output_block = 128 if row_block == 128 else 64
    programs = (groups or triton.cdiv(rows, row_block)) * triton.cdiv(outputs, output_block)
    splits = next(each for each in (4, 2, 1) if each * programs <= 2 * chip.processors or each == 1)
    return MatmulTiles(row_block, output_block, 128 if row_block < 128 else 64, 1, splits, output_block // 16, 3)


def prompt_lanes(chip: Chip, head_bytes: int, itemsize: int) -> int:
    """Return how many queries one program takes of a prompt's tile."""
    if head_bytes > WIDE_HEAD * itemsize:
        return 64 // itemsize
    return 128 if chip.is_roomy and head_bytes <= 256 and itemsize == 2 else 64


def attention_tiles(lanes: int, head_bytes: int, itemsize: int) -> AttentionTiles:
    if head_bytes <= 256:
        return AttentionTiles(64 if itemsize == 2 else 32, 8 if lanes > 64 else 4, 3)
    return AttentionTiles(32, 8, 2) if head_bytes <= 512 else AttentionTiles(16, 8, 1)
