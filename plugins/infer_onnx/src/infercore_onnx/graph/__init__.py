"""Builds the ONNX graph of any layer range from a `DecoderSpec`.

The matmuls see the `T` new positions flat. Attention sees them as a grid: `B` cache slots of `S` positions.

Inputs:
    hidden      float32 [T, H]
    spread      int64 [B, S]: which of the T positions fills each cell of the grid
    collect     int64 [T, 2]: the cell of each position
    last        int32 [B]: the index of each slot's last position, once the new ones are written
    longest     int32 []: the greatest of those, plus 1
    cos{i}      float32 [capacity, RoPE size / 2], as is sin{i}: for each kind of RoPE in `rotaries`
    factors{i}  float32 [capacity]: for each of `query_scalings`
    positions   int64 [T, 1], if some layer has query scaling or latent attention
    embedded    float32 [T, H], and input{layer} [T, input size]: the `e` and `t` of layers that read the token again
    wanted      int64 [N]: the positions whose logits to compute, on the last shard
    past{i}     float32 [B, kv heads, capacity, head size]: a layer's keys for even i, its values for odd i

An encoder has no grid and no cache. It takes only `hidden`, `wanted`, and `lengths` int64 [rows].

Outputs:
    result      float32 [N, V] on the last shard, or [N, H] if it pools, and [T, H] on the others
    present{i}  bound to the same memory as past{i}, so the cache is written in place
"""

from onnx import TensorProto, helper

from infercore.models import DecoderSpec, LatentAttentionSpec
from infercore_onnx.graph.attention import attention, bidirectional_attention, latent_attention
from infercore_onnx.graph.builder import MICROSOFT, Builder
from infercore_onnx.graph.mlp import feed_forward, layer_input
from infercore_onnx.layout import Layout


def build_graph(spec: DecoderSpec, layout: Layout) -> bytes:
    """Return a serialised model whose weights stay in the layout's files, so that it may exceed 2 GB."""
    graph = Builder(spec, layout)
    graph.output("result", *(("T", spec.hidden_size) if layout.head is None else ("N", spec.output_size)))
    if not spec.is_encoder:
        graph.input("spread", "B", "S", dtype=TensorProto.INT64)
        graph.input("collect", "T", 2, dtype=TensorProto.INT64)
        graph.input("last", "B", dtype=TensorProto.INT32)
        graph.input("longest", dtype=TensorProto.INT32)
    stream, update = _layers(graph, graph.input("hidden", "T", spec.hidden_size))
    if layout.head is None:
        result = graph.op("Add", stream, update) if update else stream
    else:
        normed, _ = graph.norm(layout.head, "final_norm", stream, update)
        wanted = graph.input("wanted", "N", dtype=TensorProto.INT64)
        result = graph.op("Gather", normed, wanted)
        if not spec.pools:
            result = graph.project(layout.head, "head", result)
        if spec.logit_cap:
            cap = graph.floats(spec.logit_cap)
            result = graph.op("Mul", graph.op("Tanh", graph.op("Div", result, cap)), cap)
    graph.nodes.append(helper.make_node("Identity", [result], ["result"]))
    whole = helper.make_graph(graph.nodes, "decoder", list(graph.inputs.values()), graph.outputs, graph.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    return bytes(helper.make_model(whole, opset_imports=opsets, ir_version=10).SerializeToString())


def _layers(graph: Builder, stream: str) -> tuple[str, str | None]:
    """Return the residual stream, and any update that it still lacks. The next norm adds that, in the same kernel."""
    update: str | None = None
    new_kv: dict[int, list[str]] = {}
    for index, part in graph.layout.layers.items():
        layer = graph.spec.layers[index]
        normed, stream = graph.norm(part, "attention_norm", stream, update)
        if isinstance(layer.mixer, LatentAttentionSpec):
            update = latent_attention(graph, index, layer.mixer, normed)
        elif graph.spec.is_encoder:
            update = bidirectional_attention(graph, index, graph.spec.attention_of(index), normed)
        else:
            update = attention(graph, index, graph.spec.attention_of(index), normed, new_kv)
        update = graph.any_norm(part, "attention_post_norm", update)
        if part.has("mlp_norm"):
            normed, stream = graph.norm(part, "mlp_norm", stream, update)
        else:
            stream = graph.op("Add", stream, update)
        update = graph.any_norm(part, "mlp_post_norm", feed_forward(graph, part, layer.ffn, normed, stream))
        if layer.input_size:
            stream = graph.op("Add", stream, update)
            update = layer_input(graph, index, layer, stream)
        if scale := graph.weight(part, "layer_scale.weight"):
            stream, update = graph.op("Mul", graph.op("Add", stream, update), scale), None
    return stream, update
