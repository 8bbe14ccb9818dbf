"""The ways in which folders hold the same weights. Each function rearranges a checkpoint that has an index."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import edit_json, write_checkpoint

INDEX, EMBEDDING, HEAD = "model.safetensors.index.json", "model.embed_tokens.weight", "lm_head.weight"


def _files(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def _move(folder, rename):
    files = _files(folder)
    moved = {file: rename(number, file) for number, file in enumerate(sorted(set(files.values())), 1)}
    for file, name in moved.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / file).rename(folder / name)
    return {tensor: moved[file] for tensor, file in files.items()}


def _join(folder, name):
    paths = [folder / file for file in set(_files(folder).values())]
    save_file({key: tensor for path in paths for key, tensor in load_file(path).items()}, folder / name)
    for path in paths:
        path.unlink()


def _edit_ends(folder, change):
    change(tensors := load_file(folder / "ends.safetensors"))
    save_file(tensors, folder / "ends.safetensors")
    layers = {tensor: file for tensor, file in _files(folder).items() if file != "ends.safetensors"}
    edit_json(folder / INDEX, weight_map=layers | dict.fromkeys(tensors, "ends.safetensors"))


def in_subfolder(folder):
    edit_json(folder / INDEX, weight_map=_move(folder, lambda _, file: f"weights/{file}"))


def stale_index(folder):
    _move(folder, lambda number, _: f"model-{number:05}-of-00005.safetensors")
    edit_json(folder / INDEX, weight_map=_files(folder) | {HEAD: "ends.safetensors"})


def no_index(folder):
    stale_index(folder)
    (folder / INDEX).unlink()


def one_file_and_stale_index(folder):
    _join(folder, "model.safetensors")


def mistaken_index(folder):
    files = _files(folder) | {"model.layers.3.self_attn.q_proj.weight": "layer0.safetensors"}
    del files[EMBEDDING]
    edit_json(folder / INDEX, weight_map=files)


def named_file(folder):
    _join(folder, "chosen.safetensors")
    (folder / INDEX).unlink()
    edit_json(write_checkpoint(folder, seed=1) / "config.json", transformers_weights="chosen.safetensors")


def named_index(folder):
    (folder / INDEX).rename(folder / "chosen.safetensors.index.json")
    edit_json(write_checkpoint(folder, seed=1) / "config.json", transformers_weights="chosen.safetensors.index.json")


def copied_head(folder):
    _edit_ends(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].copy()}))


def only_head(folder):
    _edit_ends(folder, lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))


def own_head(folder):
    """The config still says that it is tied. It differs only in its last row, as after training one new token."""
    _edit_ends(
        folder, lambda tensors: tensors.update({HEAD: np.vstack([tensors[EMBEDDING][:-1], -tensors[EMBEDDING][-1:]])})
    )


def own_head_in_one_file(folder):
    own_head(folder)
    _join(folder, "model.safetensors")
    (folder / INDEX).unlink()


SAME_MODEL = (
    *(in_subfolder, stale_index, no_index, one_file_and_stale_index, mistaken_index),
    *(named_file, named_index, copied_head, only_head),
)


def laid_out(folder, layout, **options):
    edit_json(write_checkpoint(folder, indexed=True, **options) / INDEX, metadata={})
    layout(folder)
    return folder
