import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from infercore import LLM, ConfigError, ModelError, SamplingParams
from infercore_torch.convert import convert
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import error_of, infercore


def pickled(folder, *, shards=1, **options):
    """As older releases of `transformers` saved a model: the tied head shares the embedding's memory."""
    tensors = load_file(path := write_checkpoint(folder) / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    path.unlink()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    files = {name: f"pytorch_model{f'-{index % shards}' * (shards > 1)}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "modeling.py").touch()
    return folder


def answer(model):
    with LLM(model, engine="torch", device="cpu", dtype="float32") as llm:
        return llm.generate("Hello", SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True))


@pytest.mark.slow
def test_the_error_for_a_pickle_names_the_command_that_converts_it(tmp_path, tiny_llama):
    old = pickled(tmp_path / "old model")
    assert f"infercore torch convert '{old}' NEW_FOLDER" in error_of(infercore("run", "hi", "--model", old))
    assert infercore("torch", "convert", old, tmp_path / "new").returncode == 0
    assert answer(tmp_path / "new") == answer(tiny_llama)
    assert not list((tmp_path / "new").glob("*.py"))


@pytest.mark.parametrize(
    "options", [{"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=["sharded", "oldest"]
)
def test_other_ways_of_saving_convert_too(tmp_path, tiny_llama, options):
    convert(str(pickled(tmp_path / "old", **options)), tmp_path / "new")
    assert answer(tmp_path / "new") == answer(tiny_llama)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_runs_and_a_failure_leaves_nothing(tmp_path):
    old, new = pickled(tmp_path / "old"), tmp_path / "new"
    whole = (path := old / "pytorch_model.bin").read_bytes()
    for spoil in (
        lambda: torch.save({"a": Trap(tmp_path / "sprung")}, path),
        lambda: torch.save([1], path),
        lambda: path.write_bytes(whole[:999]),
        lambda: path.write_bytes(b""),
    ):
        spoil()
        with pytest.raises(ModelError, match=r"pytorch_model\.bin"):
            convert(str(old), new)
        assert list(tmp_path.iterdir()) == [old]
    with pytest.raises(ConfigError, match="already there"):
        convert(str(old), old)
