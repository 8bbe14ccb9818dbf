"""The nodes of the feed-forward networks: a dense MLP, MoE with its router, and the one for per-layer inputs."""

import math

from infercore.models import ExpertsSpec, LayerSpec, MlpSpec
from infercore_onnx.graph.builder import MICROSOFT, Builder
from infercore_onnx.layout import Part

_OAI_LIMIT, _OAI_SLOPE = 7, 1.702
_LEAST_TOTAL = 1e-20  # sigmoids may all be 0


def feed_forward(graph: Builder, part: Part, spec: MlpSpec, x: str, residual: str) -> str:
    """`x` is the `mlp_norm` of the `residual` stream."""
    if spec.experts is None:
        return _dense(graph, part, "mlp", spec, x)
    for_router = for_experts = x
    if part.has("experts_norm"):
        for_router, for_experts = (graph.any_norm(part, name, residual) for name in ("router_norm", "experts_norm"))
    total = _routed(graph, part, spec, spec.experts, for_experts, *_route(graph, part, spec.experts, for_router))
    total = graph.any_norm(part, "experts_post_norm", total)
    if not spec.experts.shared_size:
        return total
    shared = _dense(graph, part, "shared", spec, x)
    if part.has("shared_gate"):
        shared = graph.op("Mul", shared, graph.op("Sigmoid", graph.project(part, "shared_gate", x)))
    return graph.op("Add", total, graph.any_norm(part, "shared_post_norm", shared))


def layer_input(graph: Builder, layer: int, spec: LayerSpec, x: str) -> str:
    """What the layer adds to `x` when it reads the token again."""
    part, embedded = graph.layout.layers[layer], graph.input("embedded", "T", spec.hidden_size)
    projected = graph.any_norm(part, "input_norm", graph.project(part, "input_projection", embedded))
    own = graph.input(f"input{layer}", "T", spec.input_size)
    gate = _activation(graph, spec.ffn, graph.project(part, "input_gate", x))
    inner = graph.op("Mul", gate, graph.op("Add", projected, own))
    return graph.any_norm(part, "input_post_norm", graph.project(part, "input_out", inner))


def _dense(graph: Builder, part: Part, name: str, spec: MlpSpec, x: str) -> str:
    return graph.project(part, f"{name}_out", _activated(graph, spec, graph.project(part, f"{name}_in", x)))


def _route(graph: Builder, part: Part, spec: ExpertsSpec, x: str) -> tuple[str, str]:
    """Return the experts `[T, chosen]`, and what each one's result is multiplied by."""
    op, constant = graph.op, graph.constant
    ranks = scores = op("Sigmoid" if spec.scoring == "sigmoid" else "Softmax", graph.project(part, "router", x))
    if part.has("choice_bias"):
        ranks = op("Add", scores, graph.weight(part, "choice_bias.weight"))
    if spec.chosen_groups < spec.groups:
        ranks = graph.reshape(ranks, 0, spec.groups, -1)
        merits = op("ReduceSum", graph.ops("TopK", 2, ranks, constant([2]))[0], constant([2]))
        _, left_out = graph.ops("TopK", 2, merits, constant([spec.groups - spec.chosen_groups]), axis=1, largest=0)
        zeros, lowest = op("Sub", merits, merits), op("Expand", graph.floats(-math.inf), op("Shape", left_out))
        ranks = op("Flatten", op("Add", ranks, op("ScatterElements", zeros, left_out, lowest, axis=1)))
    shares, chosen = graph.ops("TopK", 2, ranks, constant([spec.chosen]))
    if ranks != scores:
        shares = op("GatherElements", scores, chosen, axis=1)
    if spec.renormalise:
        shares = op("Div", shares, op("Add", op("ReduceSum", shares, constant([1])), graph.floats(_LEAST_TOTAL)))
    if part.has("expert_scales"):
        shares = op("Mul", shares, op("Gather", graph.weight(part, "expert_scales.weight"), chosen))
    return chosen, shares if spec.scale == 1 else op("Mul", shares, graph.floats(spec.scale))


def _routed(graph: Builder, part: Part, mlp: MlpSpec, spec: ExpertsSpec, x: str, chosen: str, shares: str) -> str:
    """Positions are sorted by expert and dealt out. An expert that gets none does not touch its weights."""
    op, constant = graph.op, graph.constant
    chosen = graph.reshape(chosen, -1)
    total = op("Shape", chosen)
    _, order = graph.ops("TopK", 2, chosen, total, largest=0)
    ones = op("Expand", constant([1]), total)
    counts = op("ScatterElements", constant([0] * spec.count), chosen, ones, reduction="add")

    def through_each(name: str, rows: str) -> str:
        dealt = enumerate(graph.ops("Split", spec.count, rows, counts, axis=0))
        return op("Concat", *(graph.project(part, f"{name}.{expert}", own) for expert, own in dealt), axis=0)

    rows = op("Gather", x, op("Div", order, constant([spec.chosen])))
    results = through_each("mlp_out", _activated(graph, mlp, through_each("mlp_in", rows)))
    results = op("Gather", results, graph.ops("TopK", 2, order, total, largest=0)[1])  # back in order
    results = graph.reshape(results, -1, spec.chosen, graph.spec.hidden_size)
    return op("ReduceSum", op("Mul", results, op("Unsqueeze", shares, constant([2]))), constant([1]), keepdims=0)


def _activated(graph: Builder, spec: MlpSpec, projected: str) -> str:
    if not spec.gated:
        return _activation(graph, spec, projected)
    gate, up = graph.ops("Split", 2, projected, axis=-1, num_outputs=2)
    if spec.activation == "swiglu_oai":
        up = graph.op("Add", graph.op("Clip", up, graph.floats(-_OAI_LIMIT), graph.floats(_OAI_LIMIT)), graph.floats(1))
    return graph.op("Mul", _activation(graph, spec, gate), up)


def _activation(graph: Builder, spec: MlpSpec, x: str) -> str:
    match spec.activation:
        case "silu":
            return graph.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0)  # x * sigmoid(alpha * x)
        case "swiglu_oai":
            clipped = graph.op("Clip", x, "", graph.floats(_OAI_LIMIT))
            return graph.op("QuickGelu", clipped, domain=MICROSOFT, alpha=_OAI_SLOPE)
        case "gelu":
            return graph.op("Gelu", x)
        case "gelu_tanh":
            return graph.op("Gelu", x, approximate="tanh")
        case "relu":
            return graph.op("Relu", x)
