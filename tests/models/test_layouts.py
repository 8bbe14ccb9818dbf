"""Folders as `transformers`, mlx-lm, PEFT and git leave them, here and on a node."""

import asyncio
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infercore import ModelError, Shard
from infercore.cluster.weights.shard_fetcher import ShardFetcher
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.models import Checkpoint
from infercore.models.folder import FolderSource
from infercore.plugins import Registry
from tests.support import layouts
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.layouts import EMBEDDING, HEAD, INDEX, laid_out

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def weights(checkpoint):
    read = checkpoint.weights.read
    return np.concatenate(
        [read(*name).weight.ravel() for name in (["embedding"], ["qkv", 3], ["final_norm"], ["head"])]
    )


def is_tied(checkpoint):
    return checkpoint.spec.names.head == checkpoint.spec.names.embedding


@pytest.mark.parametrize("layout", layouts.SAME_MODEL)
def test_every_layout_gives_the_same_tied_model(tmp_path, tiny_llama, layout):
    checkpoint = Checkpoint(str(laid_out(tmp_path, layout)))
    assert is_tied(checkpoint)
    assert np.array_equal(weights(checkpoint), weights(Checkpoint(str(tiny_llama))))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [258, 2048])
@pytest.mark.parametrize("layout", [layouts.own_head, layouts.copied_head])
def test_a_stored_head_overrules_the_config_unless_it_is_a_copy(tmp_path, caplog, layout, rows, dtype):
    checkpoint = Checkpoint(str(laid_out(tmp_path, layout, dtype=dtype, vocab_size=rows)))
    assert np.array_equal(checkpoint.weights.read("head").weight, load_file(tmp_path / "ends.safetensors")[HEAD])
    assert is_tied(checkpoint) == (caplog.text == "") == (layout is layouts.copied_head)


@pytest.mark.parametrize(
    ("layout", "is_kept"), [(layouts.copied_head, True), (layouts.own_head, False), (layouts.named_file, False)]
)
def test_the_keys_are_those_of_the_files_unless_they_are_read_in_another_way(tmp_path, layout, is_kept):
    checkpoint, files = Checkpoint(str(laid_out(tmp_path, layout))), FolderSource(tmp_path)
    assert (checkpoint.revision == files.revision) == (checkpoint.fingerprint == files.fingerprint) == is_kept


@pytest.mark.parametrize("shift", [0, 1])
def test_a_quantised_head_is_a_copy_only_if_its_scales_are_too(tmp_path, shift):
    path = write_checkpoint(tmp_path, quantization={"bits": 8, "group_size": 64}) / "model.safetensors"
    tensors, column = load_file(path), np.ones((258, 1), np.float32)
    for stem, scales in (("model.embed_tokens", column), ("lm_head", column + shift)):
        tensors |= {f"{stem}.weight": np.ones((258, 16), np.uint32), f"{stem}.scales": scales, f"{stem}.biases": column}
    save_file(tensors, path)
    checkpoint = Checkpoint(str(tmp_path))
    assert (is_tied(checkpoint), checkpoint.weights.read("head").weight[0, 0]) == (not shift, 2 + shift)


def test_the_keys_follow_weights_in_a_subfolder(tmp_path):
    first, second = (Checkpoint(str(laid_out(tmp_path / str(i), layouts.in_subfolder, seed=i))) for i in range(2))
    assert first.fingerprint != second.fingerprint
    before = first.revision
    (second.folder / "weights/ends.safetensors").replace(first.folder / "weights/ends.safetensors")
    assert Checkpoint(str(first.folder)).revision != before


@pytest.mark.parametrize("layout", [*layouts.SAME_MODEL, layouts.own_head, layouts.own_head_in_one_file])
def test_a_node_reads_what_the_head_node_does(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path / "node"))
    server = WeightServer(checkpoint := Checkpoint(str(laid_out(tmp_path / "model", layout))))

    class Head:
        name = "the head"

        async def read(self, file, start, length):
            return server.piece(pb.Range(file=file, start=start, length=length)).data

    fetcher = ShardFetcher("model", server.describe(), checkpoint.fingerprint, Registry())
    asyncio.run(fetcher.fetch(Shard("model", 0, 3, 4), Head(), print))
    assert (fetcher.checkpoint.spec, fetcher.checkpoint.fingerprint) == (checkpoint.spec, checkpoint.fingerprint)
    assert np.array_equal(weights(fetcher.checkpoint), weights(checkpoint))


@pytest.mark.parametrize("name", ["../a.safetensors", "a/../../a.safetensors", "/a.safetensors", "C:a.safetensors", 7])
def test_neither_an_index_nor_a_config_can_point_outside_the_folder(tmp_path, name):
    edit_json(write_checkpoint(tmp_path / "a", indexed=True) / INDEX, weight_map={EMBEDDING: name})
    write_checkpoint(tmp_path / "b", transformers_weights=name)
    for folder in "ab":
        with pytest.raises(ModelError, match="own folder"):
            Checkpoint(str(tmp_path / folder)).weights.embedding()


@pytest.mark.parametrize(
    ("layout", "file", "cause"),
    [
        (layouts.copied_head, "layer3.safetensors", r"has no layer3\.safetensors"),
        (layouts.no_index, "model-00005-of-00005.safetensors", "A file of weights may be missing"),
    ],
)
def test_a_missing_shard_is_the_cause(tmp_path, layout, file, cause):
    (laid_out(tmp_path, layout) / file).unlink()
    with pytest.raises(ModelError, match=cause):
        weights(Checkpoint(str(tmp_path)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.", "language_model.model.", r"They have language_model\.model\.embed_tokens\.weight, in a layout"),
        ("self_attn", "attention", r"They have model\.layers\.\d\.attention\.q_proj\.weight, in a layout"),
        ("lm_head", "unused", "set tie_word_embeddings to true"),
    ],
)
def test_tensors_under_other_names_are_the_cause(tmp_path, old, new, cause):
    path = write_checkpoint(tmp_path, tie_word_embeddings=False) / "model.safetensors"
    save_file({name.replace(old, new): tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ModelError, match=cause):
        weights(Checkpoint(str(tmp_path)))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_git_lfs_pointer_is_the_cause(tmp_path, file):
    (write_checkpoint(tmp_path) / file).write_text(POINTER)
    checkpoint = Checkpoint(str(tmp_path))
    with pytest.raises(ModelError, match=f"{file} is only a Git LFS pointer.*git lfs pull"):
        checkpoint.tokenizer, weights(checkpoint)


def test_a_pointer_that_is_not_read_does_no_harm(tmp_path, tiny_llama):
    (write_checkpoint(tmp_path) / "consolidated.safetensors").write_text(POINTER)
    assert Checkpoint(str(tmp_path)).fingerprint == Checkpoint(str(tiny_llama)).fingerprint


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"])
def test_an_adapter_is_told_from_a_model(tmp_path, caplog, file):
    (write_checkpoint(tmp_path) / file).touch()
    Checkpoint(str(tmp_path))
    assert "LoRA adapter, which is applied only with --lora" in caplog.text
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    for removed in ("model.safetensors", "config.json"):
        (tmp_path / removed).unlink()
        for model in (tmp_path, tmp_path / file):
            with pytest.raises(ModelError, match=r"It is a LoRA adapter.*its folder as --lora"):
                weights(Checkpoint(str(model)))


def test_a_sentencepiece_model_alone_is_the_cause(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").rename(tmp_path / "tokenizer.model")
    with pytest.raises(ModelError, match=r"does not read a tokenizer\.model or a tekken\.json.*save_pretrained"):
        _ = Checkpoint(str(tmp_path)).tokenizer
