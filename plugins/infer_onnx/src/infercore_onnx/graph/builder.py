"""A graph under construction, and the nodes that every kind of layer uses."""

from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from infercore.models import DecoderSpec
from infercore_onnx.layout import Layout, Part
from infercore_onnx.precision import FLOAT_BITS

MICROSOFT = "com.microsoft"

_INT8_ACTIVATIONS = 4  # MatMulNBits's accuracy_level


class Builder:
    """Its methods take and return the names of values."""

    def __init__(self, spec: DecoderSpec, layout: Layout) -> None:
        self.spec, self.layout = spec, layout
        self.nodes: list[Any] = []
        self.weights: list[TensorProto] = []
        self.inputs: dict[str, ValueInfoProto] = {}
        self.outputs: list[ValueInfoProto] = []

    def input(self, name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> str:
        self.inputs[name] = helper.make_tensor_value_info(name, dtype, shape)
        return name

    def output(self, name: str, *shape: int | str) -> str:
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def norm(self, part: Part, name: str, stream: str, update: str | None) -> tuple[str, str]:
        """Return the norm of `stream + update`, and the stream after it."""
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
                domain=MICROSOFT,
                epsilon=self.spec.norm.epsilon,
            )
        )
        return normed, normed if self.spec.normed_stream else total

    def any_norm(self, part: Part, name: str, x: str) -> str:
        """One that the layer lacks changes nothing."""
        return self.norm(part, name, x, None)[0] if part.has(name) else x

    def rms_norm(self, x: str, gain: str, epsilon: float) -> str:
        """Over the last axis, whatever the model's own kind of norm."""
        return self.op("SimplifiedLayerNormalization", x, gain, epsilon=epsilon)

    def project(self, part: Part, name: str, x: str) -> str:
        weight, scales, zero_points, bias = (
            self.weight(part, f"{name}.{kind}") for kind in ("weight", "scales", "zero_points", "bias")
        )
        if part.format.bits == FLOAT_BITS or name not in part.matrices:
            return self.op("Gemm", x, weight, *filter(None, [bias]), transB=1)
        rows, columns = part.matrices[name]
        return self.op(
            "MatMulNBits",
            *(x, weight, scales, zero_points, "", bias),
            domain=MICROSOFT,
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

    def split(self, x: str, sizes: list[int], axis: int) -> list[str]:
        return self.ops("Split", len(sizes), x, self.constant(sizes), axis=axis)

    def reshape(self, x: str, *shape: int) -> str:
        """A 0 keeps that axis as it is."""
        return self.op("Reshape", x, self.constant(list(shape)))

    def floats(self, value: float, *shape: int) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.full(shape, value, np.float32)))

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
