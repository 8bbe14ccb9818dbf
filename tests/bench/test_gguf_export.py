"""The files that the benchmarks time must be the shapes that they name."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import families
from benchmarks.gguf_export import export
from infercore.plugins import Registry

SHAPES = Path(families.__file__).with_name("shapes")
NARROW = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


@pytest.mark.parametrize(("shape", "kind"), [*((name, "MXFP4") for name in families.SHAPES), ("tiny-hybrid", "F16")])
def test_a_shapes_file_opens_as_that_shape(tmp_path, shape, kind):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((SHAPES / shape / "config.json").read_text()) | NARROW))
    export(tmp_path, tmp_path / "model.gguf", kind)
    registry = Registry.installed()
    own, wanted = (
        registry.checkpoint(str(tmp_path / "model.gguf")),
        registry.checkpoint(str(tmp_path), random_weights=True),
    )
    assert own.spec.features - {"tiled_value_heads"} == wanted.spec.features
    for layer, other in zip(own.spec.layers, wanted.spec.layers, strict=True):
        assert replace(layer, names=other.names).shapes == other.shapes
        assert (layer.ffn, getattr(layer.mixer, "window", None)) == (other.ffn, getattr(other.mixer, "window", None))
    last = own.weights.read("attention_out", own.spec.n_layers - 1).weight
    assert last.std(dtype=np.float32) == pytest.approx(0.02, rel=0.1)
