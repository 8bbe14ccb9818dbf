"""The activation, and its product with the up projection."""

import triton
import triton.language as tl
from torch import Tensor

from infercore.models import MlpSpec
from infercore_torch.kernels.overlap import await_inputs
from infercore_torch.kernels.tuning import Chip

_BLOCK = 1024


def activate(chip: Chip, x: Tensor, mlp: MlpSpec) -> Tensor:
    result = x.new_empty(len(x), mlp.size)
    _activate[len(x), triton.cdiv(mlp.size, _BLOCK)](
        x, result, mlp.activation, mlp.gated, mlp.size, _BLOCK, **chip.launch_options
    )
    return result


@triton.jit
def _activate(
    x: tl.tensor,
    result: tl.tensor,
    kind: tl.constexpr,
    gated: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < size
    own = x + row * (2 * size if gated else size) + columns
    value = activated(tl.load(own, inside, 0.0).to(tl.float32), kind)
    if gated:
        value *= up_factor(tl.load(own + size, inside, 0.0).to(tl.float32), kind)
    tl.store(result + row * size + columns, value.to(result.dtype.element_ty), inside)


@triton.jit
def activated(value: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "silu":
        value *= sigmoid(value)
    elif kind == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif kind == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        value *= sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif kind == "swiglu_oai":
        value = tl.where(value > 7.0, 7.0, value)
        value *= sigmoid(1.702 * value)
    else:
        tl.static_assert(kind == "relu")
        value = tl.maximum(value, 0.0)
    return value


@triton.jit
def up_factor(up: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Return what multiplies the activated gate."""
    if kind == "swiglu_oai":
        up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
    return up


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))  # the cap keeps the exponential finite
