"""Quantised safetensors against their own libraries, and tiny quantised models against their twins in floats."""

import re

import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from infercore import LLM, SamplingParams
from infercore.contract import Shard
from infercore.models import Checkpoint
from infercore.models.names import MATRICES, OF_EACH_EXPERT
from tests.reference.test_families import engines, logits_of
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.cluster import Cluster, complete
from tests.support.families import CASES, save_random
from tests.support.quantized import FORMATS, quantize, rewrite
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

DOWN = "model.layers.0.mlp.down_proj."


def as_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)


def one_matrix(folder, name):
    """Return its stored tensors by the last parts of their names, and our floats."""
    _, stored = quantize(folder := write_checkpoint(folder / "model", intermediate_size=96), name)
    own = {key.removeprefix(DOWN): as_torch(tensor) for key, tensor in stored.items() if key.startswith(DOWN)}
    return own, torch.from_numpy(Checkpoint(str(folder)).weights.read("mlp_out", 0).weight)


def test_fp8_is_what_transformers_unpacks(tmp_path):
    stored, ours = one_matrix(tmp_path / "blocks", "fp8 blocks")
    assert torch.equal(ours, _dequantize_fp8_weight(*stored.values(), [24, 40], torch.float32))
    stored, ours = one_matrix(tmp_path / "tensors", "fp8 tensors")
    assert torch.equal(ours, Fp8Dequantize(None)._dequantize_one(*stored.values(), torch.float32))


def test_mxfp4_is_what_transformers_unpacks(tmp_path):
    save_random(folder := tmp_path / "model", CASES["gpt_oss yarn"])
    _, stored = quantize(folder, "mxfp4")
    blocks, scales = (
        as_torch(stored[f"model.layers.2.mlp.experts.gate_up_proj_{end}"]) for end in ("blocks", "scales")
    )
    both = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[4].T.numpy()
    gate, up = Checkpoint(str(folder)).weights.blocks("mlp_in", 2, 4)
    np.testing.assert_array_equal(gate.codes().floats(), both[::2])
    np.testing.assert_array_equal(up.codes().floats(), both[1::2])


@pytest.mark.parametrize("name", [name for name in FORMATS if "config_groups" in FORMATS[name].section][:-1])
def test_it_is_what_compressed_tensors_unpacks(tmp_path, name):
    """The last is left out, since the library no longer reads `weight_g_idx`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    (stored, ours), section = one_matrix(tmp_path, name), FORMATS[name].section
    scheme = QuantizationScheme(**section["config_groups"]["group_0"])
    theirs = BaseCompressor.get_value_from_registry(section["format"]).decompress(stored, scheme)["weight"]
    assert torch.equal(ours.to(theirs.dtype), theirs)  # it rounds each product to the scales' type


def assert_same_matrices(folder, twin, tolerance=0):
    ours, floats = Checkpoint(str(folder)), Checkpoint(str(twin)).weights
    for index, layer in enumerate(ours.spec.layers):
        for name in filter(layer.names.parts, MATRICES):
            key = name, index, 3 if layer.ffn.experts and name in OF_EACH_EXPERT else None
            expected, forms = floats.read(*key), [ours.weights.read(*key).weight]
            if parts := ours.weights.blocks(*key):
                forms.append(np.concatenate([part.decoded(part.read()) for part in parts]))
            if packed := ours.weights.read_packed(*key):
                forms.append(np.concatenate([part.unpack() for part in packed[0]]))
            for form in forms:
                np.testing.assert_allclose(form, expected.weight, rtol=0, atol=tolerance, err_msg=str(key))
            np.testing.assert_array_equal(ours.weights.bias(*key), expected.bias)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gpt_oss yarn", "mxfp4"),
        ("gpt_oss yarn", "fp8 blocks"),
        ("deepseek_v3 yarn", "fp8 blocks"),
        ("glm4_moe_lite plain", "awq"),
        ("gemma4 moe", "packed asymmetric"),
        ("gemma4 small", "gptq"),
        ("mistral3 ministral", "fp8 tensors"),
        ("qwen3_5_moe fused", "fp8 tensors"),
        ("qwen3_5_moe_text separate", "gptq"),
    ],
)
def test_rows_are_put_in_order_in_every_layout(tmp_path, case, name):
    save_random(folder := tmp_path / "model", CASES[case])
    assert_same_matrices(folder, quantize(folder, name)[0])


def as_mlx_lm_saves(folder, usual, others=()):
    """`usual` is the settings of `mx.quantize`, and `others` has those of the modules that match a pattern."""
    section, stacks = dict(usual), {}

    def packed(module, floats):
        if (own := next((each for pattern, each in others if re.search(pattern, module)), usual)) != usual:
            section[module] = own
        parts = mx.quantize(mx.array(floats), **own)
        stored = {f"{module}.{end}": np.array(part) for end, part in zip(("weight", "scales", "biases"), parts)}  # noqa: B905
        return stored, np.array(mx.dequantize(*parts, **own).astype(mx.float32))

    def change(name, tensor):
        module, parent = name.removesuffix(".weight"), name.removesuffix(".weight").rpartition(".")[0]
        if name.endswith("gate_up_proj_bias"):
            return {f"{parent}.gate_proj.bias": tensor[:, ::2], f"{parent}.up_proj.bias": tensor[:, 1::2]}, tensor
        if name.endswith("down_proj_bias"):
            return {f"{parent}.down_proj.bias": tensor}, tensor
        if name.endswith("mlp.experts.down_proj"):
            stored, floats = packed(module, tensor.swapaxes(1, 2))
            return stored, floats.swapaxes(1, 2)
        if name.endswith("mlp.experts.gate_up_proj"):
            gate, up = (packed(f"{parent}.{end}_proj", tensor[..., i::2].swapaxes(1, 2)) for i, end in enumerate(GLU))
            return gate[0] | up[0], np.stack([gate[1], up[1]], 2).reshape(len(tensor), -1, 64).swapaxes(1, 2)
        if module.endswith("kv_b_proj"):
            keys, values = np.split(tensor.reshape(4, -1, 64), [32], 1)
            keys, values = packed(f"{parent}.embed_q", keys.swapaxes(1, 2)), packed(f"{parent}.unembed_out", values)
            return keys[0] | values[0], np.concatenate([keys[1].swapaxes(1, 2), values[1]], 1).reshape(-1, 64)
        if expert := re.fullmatch(r"(.*)experts\.(\d+)(\.\w+)", module):
            stored, floats = packed(f"{expert[1]}switch_mlp{expert[3]}", tensor)
            for key, own in stored.items():
                stacks.setdefault(key, {})[int(expert[2])] = own
            is_whole = len(stacks[key]) == 12
            return {key: np.stack([stacks[key][i] for i in range(12)]) for key in stored if is_whole}, floats
        return packed(module, tensor) if tensor.ndim == 2 and not module.endswith(".gate") else None

    twin, stored = rewrite(folder, change)
    edit_json(folder / "config.json", quantization=section, quantization_config=section)
    return twin, stored


GLU = ("gate", "up")
AFFINE, FP4 = {"group_size": 32, "bits": 4, "mode": "affine"}, {"group_size": 32, "bits": 4, "mode": "mxfp4"}


@pytest.mark.parametrize(
    ("case", "usual", "others"),
    [
        ("gpt_oss yarn", FP4, [("attn|embed|head|router", AFFINE | {"bits": 8})]),
        ("gpt_oss yarn", AFFINE, [("experts", FP4)]),
        ("glm4_moe_lite plain", AFFINE, [("down_proj", AFFINE | {"bits": 6})]),
    ],
)
def test_mlx_lms_layout_is_what_mlx_unpacks(tmp_path, case, usual, others):
    save_random(folder := tmp_path / "model", CASES[case])
    twin, stored = as_mlx_lm_saves(folder, usual, others)
    assert_same_matrices(folder, twin, 1e-6)
    ours, rows = Checkpoint(str(folder)), np.array([200, 7])
    assert sorted(ours.spec.tensors(Shard("model", 0, 3, 4), stored)) == sorted(stored)
    assert ours.weights.read_packed("qkv", 1)
    assert bool(ours.weights.read_packed("mlp_in", 1, 3)) == (not ours.block_formats) == (case != "gpt_oss yarn")
    table = ours.weights.table("embedding")
    np.testing.assert_allclose(table.rows(rows), Checkpoint(str(twin)).weights.embedding()[rows], atol=1e-6)
    table.close()


@pytest.mark.parametrize(
    ("case", "name"),
    [("gpt_oss yarn", "mxfp4"), ("qwen3_moe plain", "awq"), ("llama tied", "packed"), ("qwen2 plain", "fp8 blocks")],
)
def test_every_engine_gives_the_logits_of_the_twin(tmp_path, case, name):
    save_random(folder := tmp_path / "model", CASES[case])
    expected = logits_of(quantize(folder, name)[0], {"engine": "torch"}, [4])
    for options in engines(case):
        rounds = options["engine"] in ("native", "onnx")  # by default, their kernels take inputs of 8 bits
        logits = logits_of(folder, options | {"quantize": "none"} if rounds else options, [1, 4])
        assert np.abs(logits - expected).max() < TOLERANCE, options
    for engine in ("native", "onnx") if FORMATS[name].kept_as else ():
        errors = np.abs(logits_of(folder, {"engine": engine}, [4]) - expected).mean(1)
        assert 0 < np.median(errors) < 0.1 * expected.std()


def test_a_node_plans_from_the_config_and_then_computes_on_the_codes_that_it_is_sent(tmp_path):
    """The config does not list the matrix that is left in floats, in the node's first layer."""
    quantize(folder := write_checkpoint(tmp_path / "model", indexed=True), "gptq")
    with LLM(folder, engine="mlx") as llm:
        expected = llm.generate("Hello", SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))[0].text
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", "mlx", env={"INFERCORE_CACHE_DIR": str(tmp_path / "node")})
        head = cluster.head([node], "--model", folder, "--engine", "mlx", "--split", "1,3")
        assert complete(head, {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}) == expected
