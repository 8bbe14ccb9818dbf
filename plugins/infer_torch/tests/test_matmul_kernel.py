"""The Triton matmul and MoE's routing, against their references."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from infercore.models import ExpertsSpec, MlpSpec
from infercore_torch.arena import Arena
from infercore_torch.kernels import reference
from infercore_torch.matmul import RoutingRule
from infercore_torch.packing import pack, packed_pieces, place
from infercore_torch.planes import FLOATS, PlanarMatrix, Planes
from tests.support.tensors import assert_close, unpacked


def normal(outputs, inputs):
    return np.random.default_rng(0).normal(0, inputs**-0.5, (outputs, inputs))


def matrix_of(weights, bits, dtype):
    arena = Arena(torch.empty(0).device)
    if bits is None:
        return PlanarMatrix(FLOATS, Planes(place(weights, dtype, arena)), weights.shape[1])
    return PlanarMatrix.of_packed(packed_pieces(weights, bits, dtype, arena.device), weights.shape, bits, arena)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_planes_hold_what_the_plain_path_packs(fused, bits):
    weights = normal(37, 100)
    expected = unpacked(pack(weights, bits, torch.float32, Arena(torch.empty(0).device)))[:37, :100]
    assert torch.equal(matrix_of(weights, bits, torch.float32).look_up(torch.arange(37)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "activation"),
    [(1, 32, 2048, None), (1, 44, 100, "silu"), (5, 33, 1100, "relu"), (20, 64, 2048, "silu"), (140, 70, 128, None)],
)
def test_the_matmul_with_its_bias_and_activation(fused, dtype, bits, rows, outputs, inputs, activation):
    gated = activation == "silu"
    mlp = activation and MlpSpec(size=outputs // (1 + gated), activation=activation, gated=gated)
    arguments = matrix_of(normal(outputs, inputs), bits, dtype), torch.randn(outputs).to(dtype), mlp
    multiply, expected = fused.matmul(*arguments), reference.matmul(*arguments)
    for x in torch.randn(2, rows, inputs).to(dtype):  # the second finds what the first has left behind
        assert_close(multiply(x), expected(x))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(("rows", "renormalise"), [(1, True), (3, False), (40, True)])
def test_each_position_goes_through_its_own_experts(fused, dtype, bits, rows, renormalise):
    spec, mlp = ExpertsSpec(count=6, chosen=3, renormalise=renormalise), MlpSpec(size=24, activation="silu", gated=True)
    first, second = (replace(matrix_of(normal(6 * n, k), bits, dtype), experts=6) for n, k in ((48, 64), (64, 24)))
    x, logits, bias = torch.randn(rows, 64).to(dtype), torch.randn(rows, 6), torch.randn(6 * 64).to(dtype)
    logits[:, 5] = -9  # so one expert has no position

    def mix(kernels):
        routing = kernels.route(logits, RoutingRule(spec))
        results = kernels.matmul(second, bias, None)(kernels.matmul(first, None, mlp)(x, routing), routing)
        return kernels.combine(results, routing).to(dtype)

    assert_close(mix(fused), mix(reference))


@pytest.mark.parametrize(
    "rule", [{}, {"scoring": "sigmoid", "groups": 3, "chosen_groups": 2}], ids=["softmax", "groups"]
)
def test_a_long_batch_is_sorted_by_expert_even_if_a_position_is_not_a_number(fused, rule):
    logits, spec = torch.randn(300, 6), ExpertsSpec(count=6, chosen=4, renormalise=True, **rule)
    logits[7] = torch.nan
    with np.errstate(invalid="ignore"):
        routing = fused.route(logits, RoutingRule(spec))
    chosen, (experts, members) = routing.chosen.flatten(), routing.tiles
    assert routing.shares.isnan().any(1).nonzero().tolist() == [[7]]
    pairs = members[experts >= 0]
    is_pair = pairs < len(chosen)
    assert sorted(pairs[is_pair].tolist()) == list(range(len(chosen)))
    assert torch.equal(chosen[pairs[is_pair]], experts[experts >= 0, None].expand_as(pairs)[is_pair])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 512), (5, 32, 192), (70, 96, 256), (260, 160, 128)])
def test_the_default_matmul_with_packed_weights(fused, dtype, bits, rows, outputs, inputs):
    from infercore_torch.proven.packed import multiply

    x = torch.randn(rows, inputs).to(dtype)
    matrix = pack(normal(outputs, inputs), bits, dtype, Arena(x.device))
    assert_close(multiply(matrix, x), (x.float() @ unpacked(matrix).T).to(dtype))
