"""The nodes of each kind of attention. The causal ones run on `GroupQueryAttention`."""

from typing import Any

from onnx import TensorProto, helper

from infercore.models import AttentionSpec, LatentAttentionSpec, Rotary
from infercore_onnx.graph.builder import MICROSOFT, Builder
from infercore_onnx.layout import Part
from infercore_onnx.session import WINDOW_EXCESS


def attention(graph: Builder, layer: int, spec: AttentionSpec, x: str, new_kv: dict[int, list[str]]) -> str:
    """`new_kv` gathers the layers' new keys and values.

    The kernel always writes some. So a layer with a `kv_source` writes that layer's again, into the same cache.
    """
    part, epsilon = graph.layout.layers[layer], graph.spec.norm.epsilon

    def normed(flat: str, gain: str) -> str:
        heads = gain and graph.rms_norm(graph.reshape(flat, 0, -1, spec.head_dim), gain, epsilon)
        return graph.op("Flatten", heads) if heads else flat

    flat, is_source = graph.project(part, "qkv", x), graph.layout.caches[layer] in graph.layout.shared_caches
    if part.has("query_norm") or spec.value_norm or spec.query_scaling or is_source:
        queries = flat
        if spec.kv_source is None:
            queries, keys, values = graph.split(flat, [spec.query_size, spec.kv_size, spec.kv_size], axis=1)
            values = normed(values, graph.floats(1, spec.head_dim) if spec.value_norm else "")
            new_kv[layer] = [normed(keys, graph.weight(part, "key_norm.weight")), values]
        queries = normed(queries, graph.weight(part, "query_norm.weight"))
        if spec.query_scaling:
            factors = graph.input(f"factors{graph.layout.query_scalings.index(spec.query_scaling)}", "P")
            queries = graph.op("Mul", queries, graph.op("Gather", factors, _positions(graph)))
        flat = graph.op("Concat", queries, *new_kv[layer if spec.kv_source is None else spec.kv_source], axis=1)
    optional = _tables(graph, spec.rotary) if spec.rotary else ["", ""]
    attended = _attend(
        graph,
        layer,
        flat,
        *(*optional, "", "", graph.weight(part, "sinks.weight")),
        num_heads=spec.heads,
        scale=float(spec.scale),
        do_rotary=int(bool(spec.rotary)),
        local_window_size=spec.window - WINDOW_EXCESS if spec.window else -1,
    )
    return graph.project(part, "attention_out", attended)


def bidirectional_attention(graph: Builder, layer: int, spec: AttentionSpec, x: str) -> str:
    """The graph loops over the rows, since the CPU has no kernel for unlike lengths that does not pad them."""
    part, row, attended = graph.layout.layers[layer], f"row{layer}", f"attended{layer}"
    lengths = graph.input("lengths", "R", dtype=TensorProto.INT64)
    rows = graph.op(
        "SplitToSequence", graph.reshape(graph.project(part, "qkv", x), 1, -1, spec.qkv_size), lengths, axis=1
    )
    parts = [f"{row}.{name}" for name in "qkv"]
    nodes = [
        helper.make_node("Split", [row], parts, axis=2, num_outputs=3),
        helper.make_node(
            "MultiHeadAttention", parts, [attended], domain=MICROSOFT, num_heads=spec.heads, scale=float(spec.scale)
        ),
    ]
    given, result = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, None, width))]
        for name, width in ((row, spec.qkv_size), (attended, spec.output_size))
    )
    results = graph.op("SequenceMap", rows, body=helper.make_graph(nodes, row, given, result))
    joined = graph.reshape(graph.op("ConcatFromSequence", results, axis=1), -1, spec.output_size)
    return graph.project(part, "attention_out", joined)


def latent_attention(graph: Builder, layer: int, spec: LatentAttentionSpec, x: str) -> str:
    """The kernel's values are as long as its keys. So the whole key is the value too, and both are bound to one buffer.

    For the two to be the same, RoPE comes before the kernel. The result's rotated part is then dropped.
    """
    part, sizes = graph.layout.layers[layer], [spec.qkv_size - spec.key_size, spec.rope_dim, spec.kv_rank]
    queries, key_rope, latent = graph.split(graph.project(part, "qkv", x), sizes, axis=1)
    if spec.query_rank:
        queries = graph.rms_norm(queries, graph.weight(part, "query_norm.weight"), spec.epsilon)
        queries = graph.project(part, "query_up", queries)
    query_rope, rest = graph.split(graph.reshape(queries, 0, spec.heads, -1), [spec.rope_dim, spec.nope_dim], axis=2)
    queries = graph.op("Flatten", graph.op("Concat", query_rope, _by_head(graph, part, "key_up", rest), axis=2))
    latent = graph.rms_norm(latent, graph.weight(part, "key_norm.weight"), spec.epsilon)
    rotated = graph.op(
        "RotaryEmbedding",
        graph.reshape(graph.op("Concat", queries, key_rope, latent, axis=1), 0, 1, -1),
        *(_positions(graph), *_tables(graph, spec.rotary)),
        domain=MICROSOFT,
        num_heads=spec.heads + 1,
        rotary_embedding_dim=spec.rope_dim,
    )
    queries, key = graph.split(graph.op("Flatten", rotated), [spec.heads * spec.key_size, spec.key_size], axis=1)
    flat = graph.op("Concat", queries, key, key, axis=1)
    attended = _attend(graph, layer, flat, num_heads=spec.heads, scale=float(spec.scale))
    _, latents = graph.split(graph.reshape(attended, 0, spec.heads, -1), [spec.rope_dim, spec.kv_rank], axis=2)
    return graph.project(part, "attention_out", graph.op("Flatten", _by_head(graph, part, "value_up", latents)))


def _attend(graph: Builder, layer: int, qkv: str, *optional: str, **attributes: Any) -> str:
    place, attended = layer - min(graph.layout.layers), f"attended{layer}"
    _, kv_heads, size = graph.layout.cache_shapes[graph.layout.caches[layer]]
    past, present = (
        [declare(f"{name}{2 * place + i}", "B", kv_heads, "capacity", size) for i in (0, 1)]
        for declare, name in ((graph.input, "past"), (graph.output, "present"))
    )
    inputs = [graph.op("Gather", qkv, "spread"), "", "", *past, "last", "longest", *optional]
    while not inputs[-1]:
        inputs.pop()
    graph.nodes.append(
        helper.make_node(
            "GroupQueryAttention", inputs, [attended, *present], domain=MICROSOFT, kv_num_heads=kv_heads, **attributes
        )
    )
    return graph.op("GatherND", attended, "collect")


def _by_head(graph: Builder, part: Part, name: str, x: str) -> str:
    """Multiply each head of `x` `[T, heads, in]` by its own matrix."""
    heads = graph.op("Transpose", x, perm=[1, 0, 2])
    results = graph.op("FusedMatMul", heads, graph.weight(part, f"{name}.weight"), domain=MICROSOFT, transB=1)
    return graph.op("Transpose", results, perm=[1, 0, 2])


def _tables(graph: Builder, rotary: Rotary) -> list[str]:
    index = graph.layout.rotaries.index(rotary)
    return [graph.input(f"{name}{index}", "P", len(rotary.frequencies)) for name in ("cos", "sin")]


def _positions(graph: Builder) -> str:
    return graph.input("positions", "T", 1, dtype=TensorProto.INT64)
