"""The heads' norms, RoPE and the cache write, with a program for each position and key head."""

import triton
import triton.language as tl
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.kernels import PAGE_SIZE, Layout, reference
from infercore_torch.kernels.overlap import await_inputs
from infercore_torch.kernels.tuning import WIDE_HEAD, Chip
from infercore_torch.mixers import AbsorbedSpec, kv_parts
from infercore_torch.weights import HeadNorms


def rotate_and_store(
    chip: Chip,
    qkv: Tensor,
    cache: Tensor,
    layout: Layout,
    rotary: Tensor | None,
    norms: HeadNorms | None,
    spec: AttentionSpec,
) -> None:
    if isinstance(spec, AbsorbedSpec):  # all the heads would fall to one program, and RoPE turns little of each
        reference.rotate_and_store(qkv, cache, layout, rotary, norms, spec)
        return
    group, parts = spec.heads // spec.kv_heads, kv_parts(spec)
    _rotate_and_store[len(qkv), spec.kv_heads](
        qkv,
        cache,
        layout.places,
        layout.table,
        rotary,
        norms and norms.gains,
        table_width=layout.table.shape[1],
        epsilon=norms and norms.epsilon,
        kv_heads=spec.kv_heads,
        group=group,
        parts=parts,
        head_dim=spec.head_dim,
        half=0 if rotary is None else rotary.shape[2],
        page_size=PAGE_SIZE,
        head_block=triton.next_power_of_2(group + parts),
        dim_block=triton.next_power_of_2(spec.head_dim),
        num_warps=16 if spec.head_dim > WIDE_HEAD else 4,
        **chip.launch_options,
    )


@triton.jit(do_not_specialize=["table_width"])
def _rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    rotary: tl.tensor,
    gains: tl.tensor,
    table_width: tl.int32,
    epsilon: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    parts: tl.constexpr,
    head_dim: tl.constexpr,
    half: tl.constexpr,
    page_size: tl.constexpr,
    head_block: tl.constexpr,
    dim_block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(places + token * 3 + 1)
    slot = tl.load(places + token * 3 + 2).to(tl.int64)
    page = tl.load(table + slot * table_width + position // page_size).to(tl.int64)
    # The lanes are the group's queries, then any key and value.
    last_turned: tl.constexpr = group if parts > 0 else group - 1
    lanes, dims = tl.arange(0, head_block)[:, None], tl.arange(0, dim_block)[None, :]
    heads = tl.where(lanes < group, kv_head * group + lanes, lanes * kv_heads + kv_head)
    inside = (lanes < group + parts) & (dims < head_dim)
    own = qkv + (token * kv_heads * (group + parts) + heads) * head_dim
    is_turned, is_low = (lanes <= last_turned) & (dims < 2 * half), dims < half
    partners = tl.where(is_low, dims + half, dims - half)
    if rotary is not None:
        angles = rotary + position * 2 * half + dims % half
        cos, sin = tl.load(angles), tl.load(angles + half)
    if gains is not None:
        gain = tl.load(gains + heads * head_dim + dims, (lanes <= last_turned) & (dims < head_dim), 1.0)
        partner_gain = tl.load(gains + heads * head_dim + partners, is_turned, 0.0)
    await_inputs(overlaps)
    x = tl.load(own + dims, inside, 0.0).to(tl.float32)
    partner = tl.load(own + partners, is_turned, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.where(lanes <= last_turned, tl.rsqrt(tl.sum(x * x, 1) / head_dim + epsilon)[:, None], 1.0)
        x, partner = x * scale * gain, partner * scale * partner_gain
    if rotary is not None:
        x = tl.where(is_turned, x * cos + tl.where(is_low, -partner, partner) * sin, x)
    x = x.to(qkv.dtype.element_ty)
    tl.debug_barrier()  # every thread has read its partner before any query is overwritten
    tl.store(own + dims, x, inside & (lanes < group))
    cached = ((page * 2 + lanes - group) * kv_heads + kv_head) * page_size + position % page_size
    tl.store(cache + cached * head_dim + dims, x, inside & (lanes >= group))
