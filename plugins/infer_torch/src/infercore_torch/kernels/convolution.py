"""Gated DeltaNet's causal convolution and its SiLU, with a program for each chunk of a run and block of channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.delta_rule import DeltaRule
from infercore_torch.kernels import CHUNK_SIZE, Runs
from infercore_torch.kernels.activation import sigmoid


def convolve(qkv: Tensor, history: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
    result, (taps, width) = torch.empty_like(qkv), rule.conv.shape
    for own, chunks, token_block, block in ((runs.steps, None, 1, 512), (runs.prompts, runs.chunks, CHUNK_SIZE, 128)):
        if len(own):
            _convolve[len(own if chunks is None else chunks), triton.cdiv(width, block)](
                qkv,
                history,
                rule.conv,
                own,
                chunks,
                result,
                taps,
                width,
                triton.next_power_of_2(taps),
                token_block,
                block,
            )
    return result


@triton.jit
def read_run(runs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a run's first index, its length, and its source and target buffers."""
    own = runs + 4 * index
    return tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2).to(tl.int64), tl.load(own + 3).to(tl.int64)


@triton.jit
def _convolve(
    qkv: tl.tensor,
    history: tl.tensor,
    conv: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    result: tl.tensor,
    taps: tl.constexpr,
    width: tl.constexpr,
    tap_block: tl.constexpr,
    token_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    if chunks is None:
        run, offset = tl.program_id(0), 0
    else:
        tl.static_assert(taps <= token_block)  # so only a run's first chunk reads the history, and it may replace it
        run, offset = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    first, length, source, target = read_run(runs, run)
    channels = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    new, old = qkv + first * width + channels, history + (source + 1) * (taps - 1) * width + channels
    for start in range(offset, length if chunks is None else offset + 1, token_block):
        places = start + tl.arange(0, token_block)[:, None]
        inside = (places < length) & (channels < width)
        total = tl.zeros((token_block, block), tl.float32)
        for tap in tl.static_range(taps):
            weights = tl.load(conv + tap * width + channels, channels < width, 0.0)
            total += _inputs(new, old, places + (tap + 1 - taps), inside, width) * weights
        total *= sigmoid(total)
        tl.store(result + (first + places) * width + channels, total.to(result.dtype.element_ty), inside)

    entries = tl.arange(0, tap_block)[:, None]
    is_kept = (entries < taps - 1) & (channels < width) & (offset == 0)
    latest = _inputs(new, old, length + entries + (1 - taps), is_kept, width)
    tl.debug_barrier()  # every thread has read the history before any of it is overwritten
    tl.store(history + (target * (taps - 1) + entries) * width + channels, latest, is_kept)


@triton.jit
def _inputs(new: tl.tensor, old: tl.tensor, places: tl.tensor, mask: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Places below 0 are in the history, which ends at `old`."""
    offsets = places.to(tl.int64) * width
    return tl.load(new + offsets, mask & (places >= 0), 0.0).to(tl.float32) + tl.load(
        old + offsets, mask & (places < 0), 0.0
    )
