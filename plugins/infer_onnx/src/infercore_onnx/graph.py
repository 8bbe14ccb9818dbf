"""Builds the ONNX graph of any layer range from a `DecoderSpec`.

The matmuls see the `T` new positions flat. Attention sees them as a grid: `B` cache slots of `S` positions.

Inputs:
    hidden      float32 [T, H]
    spread      int64 [B, S]: which of the T positions fills each cell of the grid
    collect     int64 [T, 2]: the cell of each position
    last        int32 [B]: the index of each slot's last position, once the new ones are written
    longest     int32 []: the greatest of those, plus 1
    cos{i}      float32 [capacity, RoPE size / 2], as is sin{i}: for each kind of RoPE in `rotaries`
    wanted      int64 [N]: the positions whose logits to compute, on the last shard
    past{i}     float32 [B, kv heads, capacity, head size]: a layer's keys for even i, its values for odd i

Outputs:
    result      float32 [N, V] on the last shard, and [T, H] on the others
    present{i}  bound to the same memory as past{i}, so the cache is written in place
"""

from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from infercore.models import AttentionSpec, DecoderSpec, ExpertsSpec, MlpSpec
from infercore_onnx.layout import Layout, Part
from infercore_onnx.precision import FLOAT_BITS
from infercore_onnx.session import WINDOW_EXCESS

_MICROSOFT = "com.microsoft"
_INT8_ACTIVATIONS = 4  # MatMulNBits's accuracy_level


def build_graph(spec: DecoderSpec, layout: Layout) -> bytes:
    """Return a serialised model whose weights stay in the layout's files, so that it may exceed 2 GB."""
    return _Builder(spec, layout).build(layout)


class _Builder:
    def __init__(self, spec: DecoderSpec, layout: Layout) -> None:
        self.spec = spec
        self.nodes: list[Any] = []
        self.weights: list[TensorProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.inputs = [
            _declare("hidden", TensorProto.FLOAT, ["T", spec.hidden_size]),
            _declare("spread", TensorProto.INT64, ["B", "S"]),
            _declare("collect", TensorProto.INT64, ["T", 2]),
            _declare("last", TensorProto.INT32, ["B"]),
            _declare("longest", TensorProto.INT32, []),
        ]
        self.rotary = {rotary: [f"cos{i}", f"sin{i}"] for i, rotary in enumerate(layout.rotaries)}
        for rotary, names in self.rotary.items():
            self.inputs += [_declare(name, TensorProto.FLOAT, ["P", len(rotary.frequencies)]) for name in names]

    def build(self, layout: Layout) -> bytes:
        # Each block's output is added to the residual stream by the norm that follows it, in one kernel.
        stream, update = "hidden", None
        for index, (layer, part) in enumerate(layout.layers.items()):
            normed, stream = self.norm(part, "attention_norm", stream, update)
            attended = self.attention(part, index, self.spec.attention_of(layer), normed)
            update = self.post_norm(part, "attention_post_norm", attended)
            if self.spec.layers[layer].names.mlp_norm is None:
                stream = self.op("Add", stream, update)
            else:
                normed, stream = self.norm(part, "mlp_norm", stream, update)
            update = self.post_norm(part, "mlp_post_norm", self.mlp(part, self.spec.layers[layer].ffn, normed))
        assert update is not None  # a shard has at least one layer
        if layout.head is None:
            result = self.op("Add", stream, update)
        else:
            self.inputs.append(_declare("wanted", TensorProto.INT64, ["N"]))
            normed, _ = self.norm(layout.head, "final_norm", stream, update)
            result = self.project(layout.head, "head", self.op("Gather", normed, "wanted"))
        self.nodes.append(helper.make_node("Identity", [result], ["result"]))
        shape = ["T", self.spec.hidden_size] if layout.head is None else ["N", self.spec.vocab_size]
        self.outputs.insert(0, _declare("result", TensorProto.FLOAT, shape))
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())

    def norm(self, part: Part, name: str, stream: str, update: str | None) -> tuple[str, str]:
        """Return the norm of `stream + update`, and that sum."""
        kind = "SimplifiedLayerNormalization" if self.spec.norm.kind == "rms" else "LayerNormalization"
        weights = filter(None, [self.weight(part, f"{name}.weight"), self.weight(part, f"{name}.bias")])
        if update is None:  # the same kernel as everywhere else, so that a split does not change the rounding
            update = self.op("Sub", stream, stream)
        normed, total = f"{part.name}.{name}", f"{part.name}.{name}.sum"
        self.nodes.append(
            helper.make_node(
                f"Skip{kind}",
                [stream, update, *weights],
                [normed, "", "", total],
                domain=_MICROSOFT,
                epsilon=self.spec.norm.epsilon,
            )
        )
        return normed, total

    def post_norm(self, part: Part, name: str, x: str) -> str:
        return self.norm(part, name, x, None)[0] if f"{name}.weight" in part.tensors else x

    def head_norms(self, part: Part, spec: AttentionSpec, qkv: str) -> str:
        sizes = self.constant([spec.query_size, spec.kv_size, spec.kv_size])
        *before_rope, values = self.split(qkv, sizes, 3, axis=1)
        normed = []
        for name, x in zip(("query_norm", "key_norm"), before_rope, strict=True):
            heads, gain = (
                self.op("Reshape", x, self.constant([0, -1, spec.head_dim])),
                self.weight(part, f"{name}.weight"),
            )
            heads = self.op("SimplifiedLayerNormalization", heads, gain, epsilon=self.spec.norm.epsilon)
            normed.append(self.op("Flatten", heads))
        return self.op("Concat", *normed, values, axis=1)

    def attention(self, part: Part, index: int, spec: AttentionSpec, x: str) -> str:
        rotary = self.rotary[spec.rotary] if spec.rotary else []
        past, present = ([f"{name}{2 * index + i}" for i in (0, 1)] for name in ("past", "present"))
        shape = ["B", spec.kv_heads, "capacity", spec.head_dim]
        self.inputs += [_declare(name, TensorProto.FLOAT, shape) for name in past]
        self.outputs += [_declare(name, TensorProto.FLOAT, shape) for name in present]
        flat = self.project(part, "qkv", x)
        if "query_norm.weight" in part.tensors:
            flat = self.head_norms(part, spec, flat)
        attended = f"{part.name}.attended"
        self.nodes.append(
            helper.make_node(
                "GroupQueryAttention",
                [self.op("Gather", flat, "spread"), "", "", *past, "last", "longest", *rotary],
                [attended, *present],
                domain=_MICROSOFT,
                num_heads=spec.heads,
                kv_num_heads=spec.kv_heads,
                scale=spec.scale,
                do_rotary=int(bool(rotary)),
                local_window_size=spec.window - WINDOW_EXCESS if spec.window else -1,
            )
        )
        return self.project(part, "attention_out", self.op("GatherND", attended, "collect"))

    def mlp(self, part: Part, spec: MlpSpec, x: str) -> str:
        if spec.experts:
            return self.moe(part, spec, spec.experts, x)
        return self.project(part, "mlp_out", self.activated(spec, self.project(part, "mlp_in", x)))

    def moe(self, part: Part, mlp: MlpSpec, spec: ExpertsSpec, x: str) -> str:
        """Positions are sorted by expert and dealt out. An expert that gets none does not touch its weights."""
        logits = self.op("Gemm", x, self.weight(part, "router.weight"), transB=1)
        shares, chosen = self.ops("TopK", 2, self.op("Softmax", logits), self.constant([spec.chosen]))
        if spec.renormalise:
            shares = self.op("Div", shares, self.op("ReduceSum", shares, self.constant([1])))
        chosen = self.op("Reshape", chosen, self.constant([-1]))
        total = self.op("Shape", chosen)
        _, order = self.ops("TopK", 2, chosen, total, largest=0)
        ones = self.op("Expand", self.constant([1]), total)
        counts = self.op("ScatterElements", self.constant([0] * spec.count), chosen, ones, reduction="add")

        def through_each(name: str, rows: str) -> str:
            dealt = enumerate(self.split(rows, counts, spec.count, axis=0))
            return self.op("Concat", *(self.project(part, f"{name}.{expert}", own) for expert, own in dealt), axis=0)

        rows = self.op("Gather", x, self.op("Div", order, self.constant([spec.chosen])))
        results = through_each("mlp_out", self.activated(mlp, through_each("mlp_in", rows)))
        results = self.op("Gather", results, self.ops("TopK", 2, order, total, largest=0)[1])  # back in order
        results = self.op("Reshape", results, self.constant([-1, spec.chosen, self.spec.hidden_size]))
        weighted = self.op("Mul", results, self.op("Unsqueeze", shares, self.constant([2])))
        return self.op("ReduceSum", weighted, self.constant([1]), keepdims=0)

    def activated(self, spec: MlpSpec, projected: str) -> str:
        if not spec.gated:
            return self.activation(spec, projected)
        gate, up = self.ops("Split", 2, projected, axis=-1, num_outputs=2)
        return self.op("Mul", self.activation(spec, gate), up)

    def activation(self, spec: MlpSpec, x: str) -> str:
        match spec.activation:
            case "silu":
                return self.op("QuickGelu", x, domain=_MICROSOFT, alpha=1.0)  # x * sigmoid(alpha * x)
            case "gelu":
                return self.op("Gelu", x)
            case "gelu_tanh":
                return self.op("Gelu", x, approximate="tanh")
            case "relu":
                return self.op("Relu", x)

    def project(self, part: Part, name: str, x: str) -> str:
        weight, scales, zero_points, bias = (
            self.weight(part, f"{name}.{kind}") for kind in ("weight", "scales", "zero_points", "bias")
        )
        if part.format.bits == FLOAT_BITS:
            return self.op("Gemm", x, weight, *filter(None, [bias]), transB=1)
        rows, columns = part.matrices[name]
        return self.op(
            "MatMulNBits",
            *(x, weight, scales, zero_points, "", bias),
            domain=_MICROSOFT,
            N=rows,
            K=columns,
            bits=part.format.bits,
            block_size=part.format.block_size,
            accuracy_level=_INT8_ACTIVATIONS,
        )

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """The same, for `count` outputs."""
        outputs = [f"{kind}{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def split(self, x: str, sizes: str, count: int, axis: int) -> list[str]:
        return self.ops("Split", count, x, sizes, axis=axis)

    def constant(self, values: list[int]) -> str:
        return self.op("Constant", value_ints=values)

    def weight(self, part: Part, name: str) -> str:
        """Return the name of a tensor in the part's file, or "", which ONNX reads as absent, if there is none."""
        if (stored := part.tensors.get(name)) is None:
            return ""
        tensor = TensorProto(
            name=f"{part.name}.{name}",
            data_type=helper.np_dtype_to_tensor_dtype(np.dtype(stored.dtype)),
            dims=stored.shape,
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in (("location", part.file_name), ("offset", stored.offset), ("length", stored.size)):
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return str(tensor.name)


def _declare(name: str, dtype: int, shape: list[Any]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)
