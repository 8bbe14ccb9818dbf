"""Quantised safetensors, against their twins in floats. `tests/reference` has the formats' own libraries."""

import json
import os
import shutil

import numpy as np
import pytest

from infercore import EngineError, ModelError
from infercore.contract import Shard
from infercore.models import Checkpoint, tensors
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.quantized import BF16, FORMATS, quantize, rewrite, save

OF_LINEARS = [name for name in FORMATS if name != "mxfp4"]
MATRICES = ("qkv", "attention_out", "mlp_in", "mlp_out")
DOWN = "model.layers.0.mlp.down_proj"


def written(folder, name, **options):
    folder = write_checkpoint(folder / "model", intermediate_size=96, **options)
    return folder, *quantize(folder, name)


def formats(checkpoint, name, layer):
    return [part.format.name for part in checkpoint.weights.blocks(name, layer)]


@pytest.mark.parametrize("name", OF_LINEARS)
def test_a_format_gives_its_exact_floats_and_blocks_that_decode_to_them(tmp_path, name):
    folder, twin, _ = written(tmp_path, name, attention_bias=True)
    ours, floats, kept_as = Checkpoint(str(folder)), Checkpoint(str(twin)).weights, FORMATS[name].kept_as
    assert [each.name for each in ours.block_formats] == [kept_as] * bool(kept_as)
    assert formats(ours, "qkv", 0) == [kept_as] * 3 * bool(kept_as)
    assert formats(ours, "attention_out", 1) == ["F32"] * bool(kept_as)
    for matrix, layer in ((matrix, layer) for matrix in MATRICES for layer in (0, 1)):
        expected, read = floats.read(matrix, layer), ours.weights.read(matrix, layer)
        np.testing.assert_array_equal(read.weight, expected.weight)
        np.testing.assert_array_equal(read.bias, expected.bias)
        first = 0
        for part in ours.weights.blocks(matrix, layer):
            for rows in (np.arange(len(part)), np.array([29, 3, 12])):
                np.testing.assert_array_equal(part[rows].floats(), expected.weight[first + rows])
                np.testing.assert_array_equal(part.decoded(part[rows].read()), expected.weight[first + rows])
            first += len(part)


@pytest.mark.parametrize("name", OF_LINEARS)
def test_a_shard_needs_the_tensors_that_decode_its_own_layers_and_no_others(tmp_path, name):
    folder, _, stored = written(tmp_path, name)
    needed = Checkpoint(str(folder)).spec.tensors(Shard("model", 1, 2, 4), stored)
    own = [each for each in stored if each.startswith(("model.layers.1.", "model.layers.2.")) and "_shape" not in each]
    assert sorted(needed) == sorted(own)


def test_each_header_is_parsed_once(tmp_path, monkeypatch):
    folder, parsed, read_header = written(tmp_path, "gptq", indexed=True)[0], [], tensors.read_header
    monkeypatch.setattr(tensors, "read_header", lambda path: parsed.append(path) or read_header(path))
    weights = Checkpoint(str(folder)).weights
    for layer in range(4):
        weights.layer(layer)
        weights.blocks("mlp_out", layer)[0].read()
    assert len(parsed) == len(set(parsed)) > 0


@pytest.mark.parametrize(
    ("name", "listing"),
    [
        ("awq", {"modules_to_not_convert": ["layers.1.self_attn.o_proj"]}),
        ("gptq", {"dynamic": {r"-:.*\.1\..*o_proj": {}}}),
        ("packed", {"ignore": ["lm_head", "re:(", r"re:.*\.1\.self_attn\.o_proj$"]}),
        ("packed", {"ignore": ["model.language_model.layers.1.*.o_proj"]}),
    ],
)
def test_the_config_alone_gives_the_formats_until_the_headers_can(tmp_path, name, listing):
    folder = written(tmp_path, name)[0]
    edit_json(folder / "config.json", quantization_config=FORMATS[name].section | listing)
    (alone := tmp_path / "alone").mkdir()
    shutil.copy(folder / "config.json", alone)
    estimated, known = (
        [formats(Checkpoint(str(each)), matrix, layer) for matrix in MATRICES for layer in (0, 1)]
        for each in (alone, folder)
    )
    assert estimated == known


def test_bits_may_differ_from_one_matrix_to_the_next(tmp_path):
    folder, _, stored = written(tmp_path, "gptq")
    own, floats = FORMATS["gptq int8"].pack(np.random.default_rng(1), (64, 96))
    save(stored | {DOWN + ending: tensor for ending, tensor in own.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=FORMATS["gptq"].section | {"dynamic": {DOWN: {"bits": 8}}})
    checkpoint = Checkpoint(str(folder))
    assert (formats(checkpoint, "mlp_out", 0), formats(checkpoint, "mlp_out", 1)) == (["Q8_0"], ["Q4_0"])
    np.testing.assert_array_equal(checkpoint.weights.blocks("mlp_out", 0)[0].codes().floats(), floats)


@pytest.mark.parametrize(("scale", "error"), [(255 * 2.0**-24, 0), (255 * 2.0**-25, 8 * 2.0**-25), (65280, 0)])
def test_a_bfloat16_scale_is_exact_in_blocks_unless_it_is_tiny(tmp_path, scale, error):
    folder, _, stored = written(tmp_path, "packed")
    save(stored | {f"{DOWN}.weight_scale": np.full((64, 3), scale, BF16)}, folder / "model.safetensors")
    (part,) = Checkpoint(str(folder)).weights.blocks("mlp_out", 0)
    assert np.abs(part.codes().floats() - part.floats()).max() == error


@pytest.mark.parametrize(
    ("name", "ending", "tensor", "named"),
    [
        ("packed", ".weight_scale", np.full((64, 3), 1e5, BF16), "range of float16.*--quantize none"),
        ("packed", ".weight_scale", np.ones((64, 5), BF16), r"weight_scale is \(64, 5\), but config.json implies"),
        ("packed", ".weight_scale", None, "lacks its scales"),
        ("packed", ".weight_packed", np.ones((64, 9), np.int32), r"weight_packed is \(64, 9\)"),
        ("gptq", ".qzeros", np.zeros((3, 8), np.int32), "Set sym to false"),
        ("gptq", ".g_idx", np.arange(96, dtype=np.int32) % 3, "Set desc_act to true"),
        ("gptq", ".g_idx", np.arange(96, dtype=np.int32), "a group that has no scale"),
        ("awq", ".qweight", np.ones((96, 8), np.float32), "is F32. infercore reads I32"),
        ("fp8 blocks", ".weight_scale_inv", np.ones((5, 5), np.float32), "config.json implies"),
        ("fp8 blocks", ".weight_scale_inv", None, "lacks its scales"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(tmp_path, name, ending, tensor, named):
    folder, _, stored = written(tmp_path, name)
    stored[DOWN + ending] = tensor
    save({key: each for key, each in stored.items() if each is not None}, folder / "model.safetensors")
    weights = Checkpoint(str(folder)).weights
    with pytest.raises(ModelError, match=named):
        weights.blocks("mlp_out", 0)[0].read() if FORMATS[name].kept_as else weights.read("mlp_out", 0)


def with_weights(name, **changes):
    group = FORMATS[name].section["config_groups"]["group_0"]
    return FORMATS[name].section | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "BITSANDBYTES.*reads awq, .*--quantize int8"),
        ({"load_in_4bit": True}, "ANOTHER METHOD"),
        (FORMATS["awq"].section | {"version": "gemv"}, "version 'gemv'"),
        (FORMATS["gptq"].section | {"bits": 3}, "bits 3"),
        (FORMATS["gptq"].section | {"dynamic": {".*": {"bits": 2}}}, "bits 2"),
        (FORMATS["gptq"].section | {"checkpoint_format": "marlin"}, "marlin"),
        (FORMATS["packed"].section | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (FORMATS["packed"].section | {"format": "int-quantized"}, "int-quantized"),
        (FORMATS["packed"].section | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (FORMATS["packed"].section | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_weights("packed", num_bits=2), "num_bits 2"),
        (FORMATS["fp8 blocks"].section | {"weight_block_size": [128]}, "weight_block_size"),
    ],
)
def test_another_way_of_quantising_is_refused_from_the_config(tmp_path, section, named):
    edit_json(write_checkpoint(tmp_path) / "config.json", quantization_config=section)
    with pytest.raises(ModelError, match=named):
        Checkpoint(str(tmp_path))


def test_codes_without_their_config_are_refused(tmp_path):
    folder = written(tmp_path, "awq")[0]
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(ModelError, match="needs a quantization_config"):
        Checkpoint(str(folder)).weights.layer(0)


def test_a_multimodal_model_may_state_the_format_only_for_its_text(tmp_path):
    folder, twin, stored = written(tmp_path, "awq", tie_word_embeddings=True)
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    save({f"language_model.{name}": tensor for name, tensor in stored.items()}, folder / "model.safetensors")
    (part,) = Checkpoint(str(folder)).weights.blocks("mlp_out", 0)
    np.testing.assert_array_equal(part.codes().floats(), Checkpoint(str(twin)).weights.read("mlp_out", 0).weight)


def test_a_quantised_table_is_read_by_rows_from_a_file_that_stays_open(tmp_path):
    own, floats = FORMATS["packed"].pack(np.random.default_rng(0), (258, 64))
    folder = write_checkpoint(tmp_path / "model", quantization_config=FORMATS["packed"].section)
    embedding = {f"model.embed_tokens.weight{ending}": tensor for ending, tensor in own.items()}
    _, stored = rewrite(folder, lambda name, _: (embedding, floats) if "embed_tokens" in name else None)
    table, rows = Checkpoint(str(folder)).weights.table("embedding"), np.array([257, 3, 3, 100])
    moved = (folder / "model.safetensors").rename(tmp_path / "moved")
    np.testing.assert_array_equal(table.rows(rows), floats[rows])
    save(stored | {"model.embed_tokens.weight_scale": np.ones((258, 2), BF16)}, moved)
    os.utime(moved, ns=(0, 0))
    with pytest.raises(EngineError, match="has changed"):
        table.rows(rows)
    table.close()
