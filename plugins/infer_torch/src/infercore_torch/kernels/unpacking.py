"""Turns a tile of a `PlanarMatrix` into floats, in registers.

A tile is one `block` of `depth` weights, in `width` words, from each of some rows. It is unpacked once for each place
in a word, so no thread needs what another has read.
"""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def read(
    plane: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    inputs: tl.constexpr,
    span: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    is_ragged: tl.constexpr,
) -> tl.tensor:
    """Return, for each word of a tile, the entry of a plane that has one for each `span` weights."""
    count: tl.constexpr = depth // span if depth > span else 1
    entries = (block * count if depth >= span else block // (span // depth)) + tl.arange(0, count)
    own, mask = row * (inputs // span) + entries, entries < inputs // span if is_ragged else None
    other: tl.constexpr = 0 if is_ragged else None
    bits: tl.constexpr = plane.dtype.element_ty.primitive_bitwidth
    if bits < 32 and count * bits < 64:  # a load is made ahead of its use only if a thread takes four bytes or more
        # The last word may end past the plane, but not past its allocation.
        words = tl.load(plane.to(tl.pointer_type(tl.int32)) + own // (32 // bits), mask, other)
        words >>= own.to(tl.int32) * bits & 31
        tile = words.to(tl.int8 if bits == 8 else tl.int16).to(plane.dtype.element_ty, bitcast=True)
    else:
        tile = tl.load(plane + own, mask, other)
    if count < width:
        spread = tl.broadcast_to(tl.expand_dims(tile, -1), tile.shape + (width // count,))  # noqa: RUF005
        tile = tl.reshape(spread, tile.shape[:-1] + (width,))  # noqa: RUF005
    return tile


@triton.jit
def levels(
    low: tl.tensor,
    high: tl.tensor,
    place: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    early: tl.constexpr,
    late: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the level at one place of each word. `high` has the word's fifth and sixth bits from its own bit 4 on.

    A GPU converts integers slowly, so a code is put into the bits of a float whose last bit is worth 1.
    Unless they are 0, `early` and `late` have a byte for each of sixteen codes.
    """
    shift: tl.constexpr = 0 if early != 0 else 8 * place if bits == 8 else 4 * place
    is_byte: tl.constexpr = bits == 8 or early != 0
    if early != 0:
        table = tl.where(low >> 4 * place & 8 == 0, tl.full((1,), early, tl.uint64), tl.full((1,), late, tl.uint64))
        low = (table >> (8 * (low >> 4 * place & 7)).to(tl.uint64)).to(tl.uint16)
    if is_byte and dtype == tl.bfloat16:  # it has room for seven bits. The eighth chooses between 256 and 128.
        found, base = _field(low, shift, 127, _words(0x4300)), _field(low, shift, 128, _words(0x4380))
        result = found.to(dtype, bitcast=True) - base.to(dtype, bitcast=True)
    else:
        short: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        found = _field(low, shift, 255 if is_byte else 15, _words(0x4300 if short == tl.bfloat16 else 0x6400))
        if high is not None:
            found = _field(high, (bits - 4) * place, (1 << bits) - 16, found)
        result = (found.to(short, bitcast=True) - ((128.0 if short == tl.bfloat16 else 1024.0) + zero)).to(dtype)
    return result


@triton.jit
def _words(value: tl.constexpr) -> tl.tensor:
    return tl.full((1,), value, tl.uint16)


@triton.jit
def _field(words: tl.tensor, shift: tl.constexpr, mask: tl.constexpr, base: tl.tensor) -> tl.tensor:
    """Return `(words >> shift & mask) ^ base`. The compiler would not see that one register can take two words."""
    if _IS_INTERPRETED:
        result = words >> shift & mask ^ base
    else:
        code: tl.constexpr = "{.reg .b32 a; shr.u32 a, $1, $2; lop3.b32 $0, a, $4, $6, 0x6a;}"
        operands = words, tl.full((1,), shift, tl.int32), tl.full((1,), mask * 0x10001, tl.int32), base
        result = tl.inline_asm_elementwise(code, "=r,r,r,r,r,r,r", operands, tl.uint16, is_pure=True, pack=2)
    return result
