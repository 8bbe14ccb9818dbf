"""The matmul with an 8-bit or a 4-bit matrix. Weights become floats only on the chip, a tile at a time."""

import math

import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.packing import Packed
from infercore_torch.precision import GROUP


def choose_tiles(x: Tensor) -> dict[str, int]:
    """Return the launch options of a matmul that unpacks its weights."""
    rows, inputs = x.shape
    # Decoding is bound by reading the weights, and takes narrow, deep tiles so that every processor has some.
    row_block, output_block, deepest = (16, 32, 256) if rows <= 16 else (64, 64, 128) if rows <= 256 else (128, 128, 64)
    if x.dtype.itemsize == 4:  # float32 has no tensor cores to feed, and twice the bytes
        row_block, output_block, deepest = min(row_block, 32), 32, GROUP
    return {
        "row_block": row_block,
        "output_block": output_block,
        "input_block": math.gcd(inputs, deepest),
        "num_warps": 8 if row_block == 128 else 4,
        "num_stages": 4 if row_block == 16 else 3,
    }


def multiply(matrix: Packed, x: Tensor) -> Tensor:
    rows, outputs, tiles = len(x), len(matrix.codes), choose_tiles(x)
    result = x.new_empty(rows, outputs)
    _multiply_packed[triton.cdiv(rows, tiles["row_block"]), triton.cdiv(outputs, tiles["output_block"])](
        x,
        matrix.codes,
        matrix.scales,
        result,
        rows,
        outputs=outputs,
        inputs=matrix.inputs,
        bits=matrix.bits,
        group=GROUP,
        **tiles,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def _multiply_packed(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: tl.int32,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    bits: tl.constexpr,
    group: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    # It computes the transpose, because tensor cores take only their first operand from registers.
    row = (tl.program_id(0) * row_block + tl.arange(0, row_block)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * output_block + tl.arange(0, output_block)).to(tl.int64)[:, None]
    is_row, is_output = row < rows, output < outputs
    own_x = x + row * inputs + tl.arange(0, input_block)[:, None]
    own_codes = codes + output * (inputs * bits // 8) + tl.arange(0, input_block * bits // 8)[None, :]
    total = tl.zeros((output_block, row_block), tl.float32)
    for step in range(inputs // input_block):
        values = tl.load(own_x + step * input_block, is_row, 0.0)
        weights = tl.load(own_codes + step * (input_block * bits // 8), is_output, 0)
        if bits == 4:
            groups = step * (input_block // group) + tl.arange(0, input_block // group)[None, :]
            own_scales = scales + (groups * outputs + output) * 2
            scale = tl.load(own_scales, is_output, 0.0).to(tl.float32)[:, :, None]
            offset = tl.load(own_scales + 1, is_output, 0.0).to(tl.float32)[:, :, None]
            levels = tl.reshape(tl.interleave(weights >> 4, weights & 15), (output_block, input_block // group, group))
            weights = tl.reshape(levels.to(tl.float32) * scale + (offset - 8 * scale), (output_block, input_block))
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    if bits == 8:
        total *= tl.load(scales + output, is_output, 0.0).to(tl.float32)
    tl.store(result + row * outputs + output, total.to(result.dtype.element_ty), is_row & is_output)
