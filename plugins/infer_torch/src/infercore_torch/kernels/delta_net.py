"""The gated delta rule over a pool of states: recurrent steps for decoding, and a chunked form for prompts.

A state's columns do not interact, so a program holds a block of them on the chip, and reads and writes it once.
The chunked form is that of `infercore_torch.delta_rule.scan`. `_solve` does, for all chunks at once, what needs no
state, and then `_scan` carries each prompt's state from chunk to chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.delta_rule import DeltaRule
from infercore_torch.kernels import CHUNK_SIZE, Runs
from infercore_torch.kernels.activation import sigmoid
from infercore_torch.kernels.convolution import read_run
from infercore_torch.kernels.tuning import SMALLEST_DOT

_VALUE_BLOCK = 32


def delta_rule(convolved: Tensor, rates: Tensor, matrices: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
    spec, count = rule.spec, len(convolved)
    result = rates.new_empty(count, spec.value_heads, spec.value_dim)
    inputs, blocks = (convolved, rates, rule.decay_scale, rule.decay_bias), triton.cdiv(spec.value_dim, _VALUE_BLOCK)
    sizes = {
        "key_heads": spec.key_heads,
        "heads": spec.value_heads,
        "neighbours": 1 if spec.is_tiled else spec.value_heads // spec.key_heads,
        "key_dim": spec.key_dim,
        "value_dim": spec.value_dim,
        "key_block": max(triton.next_power_of_2(spec.key_dim), SMALLEST_DOT),
    }
    if len(runs.steps):
        _step[len(runs.steps), spec.value_heads, blocks](
            *inputs, matrices, runs.steps, result, **sizes, value_block=_VALUE_BLOCK
        )
    if len(runs.prompts):
        solvers, scores = (rates.new_empty(count, spec.value_heads, CHUNK_SIZE) for _ in range(2))
        # TF32 runs on tensor cores, and has as many digits as the 16-bit inputs or more.
        chunked = sizes | {"size": CHUNK_SIZE, "precision": "ieee" if convolved.dtype == torch.float32 else "tf32"}
        _solve[len(runs.chunks), spec.value_heads](
            *inputs, runs.prompts, runs.chunks, solvers, scores, **chunked, levels=CHUNK_SIZE.bit_length() - 1
        )
        _scan[len(runs.prompts), spec.value_heads, blocks](
            *inputs,
            matrices,
            runs.prompts,
            solvers,
            scores,
            result,
            **chunked,
            value_block=_VALUE_BLOCK,
            num_warps=8,
            num_stages=1,
        )
    return result


@triton.jit
def _step(
    x: tl.tensor,
    rates: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    matrices: tl.tensor,
    runs: tl.tensor,
    result: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    neighbours: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    first, length, source, target = read_run(runs, tl.program_id(0))
    head, columns = tl.program_id(1), tl.program_id(2) * value_block + tl.arange(0, value_block)[None, :]
    dims = tl.arange(0, key_block)[:, None]
    own, inside = matrices + (head * key_dim + dims) * value_dim + columns, (dims < key_dim) & (columns < value_dim)
    state = tl.load(own + source * heads * key_dim * value_dim, inside, 0.0)
    for offset in range(length):
        token = first + offset
        row = x + token * (2 * key_heads * key_dim + heads * value_dim)
        query, key = _queries_and_keys(row + dims, dims < key_dim, 0, key_heads, neighbours, key_dim)
        value = tl.load(row + 2 * key_heads * key_dim + head * value_dim + columns, columns < value_dim, 0.0)
        strength, log_decay = _gates(rates, decay_scale, decay_bias, token, token >= 0, heads)
        state *= tl.exp(log_decay)
        state += key * (strength * (value.to(tl.float32) - tl.sum(key * state, 0)[None, :]))
        mixed = tl.sum(query * state, 0)[None, :]
        tl.store(result + (token * heads + head) * value_dim + columns, mixed, columns < value_dim)
    tl.store(own + target * heads * key_dim * value_dim, state, inside)


@triton.jit
def _solve(
    x: tl.tensor,
    rates: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    runs: tl.tensor,
    chunks: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    neighbours: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    size: tl.constexpr,
    precision: tl.constexpr,
    levels: tl.constexpr,
) -> None:
    first, length, _, _ = read_run(runs, tl.load(chunks + 2 * tl.program_id(0)))
    lanes, dims = tl.arange(0, size), tl.arange(0, key_block)[None, :]
    places = tl.load(chunks + 2 * tl.program_id(0) + 1) + lanes
    tokens, is_live, later, earlier = first + places, places < length, lanes[:, None], lanes[None, :]
    rows = x + tokens[:, None] * (2 * key_heads * key_dim + heads * value_dim)
    queries, keys = _queries_and_keys(
        rows + dims, is_live[:, None] & (dims < key_dim), 1, key_heads, neighbours, key_dim
    )
    strengths, log_decays = _gates(rates, decay_scale, decay_bias, tokens, is_live, heads)
    totals = tl.cumsum(log_decays, 0)
    fades = tl.exp(tl.where(later >= earlier, totals[:, None] - totals[None, :], float("-inf")))
    own = (tokens[:, None] * heads + tl.program_id(1)) * size + earlier
    tl.store(scores + own, tl.dot(queries, tl.trans(keys), input_precision=precision) * fades, is_live[:, None])

    system = tl.dot(keys, tl.trans(keys), input_precision=precision) * fades * strengths[:, None]
    # The inverse of the identity plus what is below that diagonal. Each level joins pairs of inverted blocks.
    inverse = tl.where(later == earlier, 1.0, 0.0)
    for level in range(levels):
        corners = tl.where((later > earlier) & ((later ^ earlier) >> level == 1), system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="ieee"), inverse, input_precision="ieee")
    tl.store(solvers + own, inverse * strengths[None, :], is_live[:, None])


@triton.jit
def _scan(
    x: tl.tensor,
    rates: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    matrices: tl.tensor,
    runs: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    result: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    neighbours: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    size: tl.constexpr,
    precision: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    first, length, source, target = read_run(runs, tl.program_id(0))
    head, columns = tl.program_id(1), tl.program_id(2) * value_block + tl.arange(0, value_block)[None, :]
    lanes, dims = tl.arange(0, size), tl.arange(0, key_block)
    own = matrices + (head * key_dim + dims[:, None]) * value_dim + columns
    inside = (dims < key_dim)[:, None] & (columns < value_dim)
    state = tl.load(own + source * heads * key_dim * value_dim, inside, 0.0)
    for offset in range(0, length, size):
        tokens, is_live = first + offset + lanes, offset + lanes < length
        rows = x + tokens[:, None] * (2 * key_heads * key_dim + heads * value_dim)
        is_key, is_value = is_live[:, None] & (dims < key_dim)[None, :], is_live[:, None] & (columns < value_dim)
        queries, keys = _queries_and_keys(rows + dims[None, :], is_key, 1, key_heads, neighbours, key_dim)
        values = tl.load(rows + 2 * key_heads * key_dim + head * value_dim + columns, is_value, 0.0).to(tl.float32)
        totals = tl.cumsum(_gates(rates, decay_scale, decay_bias, tokens, is_live, heads)[1], 0)
        whole, since_start = tl.min(totals), tl.exp(totals)[:, None]  # no log of a decay is above 0
        entries = tokens[:, None] * heads + head
        solver = tl.load(solvers + entries * size + lanes[None, :], is_live[:, None], 0.0)
        errors = values - tl.dot(keys, state, input_precision=precision) * since_start
        corrections = tl.dot(solver, errors, input_precision=precision)
        recalled = tl.dot(queries, state, input_precision=precision) * since_start
        score = tl.load(scores + entries * size + lanes[None, :], is_live[:, None], 0.0)
        mixed = tl.dot(score, corrections, recalled, input_precision=precision)
        tl.store(result + entries * value_dim + columns, mixed, is_value)
        corrections *= tl.exp(whole - totals)[:, None]
        state = tl.dot(tl.trans(keys), corrections, state * tl.exp(whole), input_precision=precision)
    tl.store(own + target * heads * key_dim * value_dim, state, inside)


@triton.jit
def _queries_and_keys(
    rows: tl.tensor,
    mask: tl.tensor,
    axis: tl.constexpr,
    key_heads: tl.constexpr,
    neighbours: tl.constexpr,
    key_dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return those of this program's value head, normalised along `axis`. So many `neighbours` share them."""
    own = rows + tl.program_id(1) // neighbours % key_heads * key_dim
    queries = tl.load(own, mask, 0.0).to(tl.float32)
    keys = tl.load(own + key_heads * key_dim, mask, 0.0).to(tl.float32)
    queries *= tl.rsqrt((tl.sum(queries * queries, axis, keep_dims=True) + 1e-6) * key_dim)
    return queries, keys * tl.rsqrt(tl.sum(keys * keys, axis, keep_dims=True) + 1e-6)


@triton.jit
def _gates(
    rates: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    tokens: tl.tensor,
    is_live: tl.tensor,
    heads: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the strength of each position's correction, and the log of its decay, for this program's value head."""
    head = tl.program_id(1)
    own = rates + tokens * 2 * heads + head
    rate = tl.load(own + heads, is_live, 0.0) + tl.load(decay_bias + head)
    softplus = tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))
    return sigmoid(tl.load(own, is_live, 0.0)), tl.where(is_live, softplus * tl.load(decay_scale + head), 0.0)
