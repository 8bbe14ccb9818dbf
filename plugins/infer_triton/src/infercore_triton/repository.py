"""Writes a model into a Triton model repository."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from infercore import ConfigError
from infercore_triton.messages import REPLY, REQUEST

_FAUXPILOT_SCALARS = {
    pb.TYPE_INT32: ("start_id", "end_id", "runtime_top_k", "random_seed", "beam_width"),
    pb.TYPE_FP32: ("runtime_top_p", "temperature", "repetition_penalty", "len_penalty", "beam_search_diversity_rate"),
    pb.TYPE_BOOL: ("is_return_log_probs",),
}


def write_stage(folder: Path, parameters: Mapping[str, str], *, force: bool) -> None:
    config = pb.ModelConfig()
    config.input.add(name=REQUEST, data_type=pb.TYPE_UINT8, dims=[-1])
    config.output.add(name=REPLY, data_type=pb.TYPE_UINT8, dims=[-1])
    _write(folder, config, parameters, "StageModel", force)


def write_fauxpilot(folder: Path, parameters: Mapping[str, str], *, force: bool) -> None:
    config = pb.ModelConfig(max_batch_size=4)
    for name, dims in (("input_ids", [-1]), ("input_lengths", [1]), ("request_output_len", [-1])):
        config.input.add(name=name, data_type=pb.TYPE_INT32, dims=dims)
    for data_type, names in _FAUXPILOT_SCALARS.items():
        for name in names:
            config.input.add(name=name, data_type=data_type, dims=[1], optional=True)
    for name in ("stop_words_list", "bad_words_list"):
        config.input.add(name=name, data_type=pb.TYPE_INT32, dims=[2, -1], optional=True)
    config.output.add(name="output_ids", data_type=pb.TYPE_INT32, dims=[-1, -1])
    config.output.add(name="sequence_length", data_type=pb.TYPE_INT32, dims=[-1])
    config.output.add(name="output_log_probs", data_type=pb.TYPE_FP32, dims=[-1, -1])
    config.output.add(name="cum_log_probs", data_type=pb.TYPE_FP32, dims=[-1])
    _write(folder, config, parameters, "FauxPilotModel", force)


def _write(folder: Path, config: Any, parameters: Mapping[str, str], model_class: str, force: bool) -> None:
    if folder.exists() and not force:
        raise ConfigError(
            f"{folder} is already there. Choose another --name, or pass --force to replace its two files."
        )
    config.name, config.backend = folder.name, "python"
    config.instance_group.add(count=1, kind=pb.ModelInstanceGroup.KIND_CPU)  # the engine finds its own device
    for name, value in parameters.items():
        config.parameters[name].string_value = value
    (folder / "1").mkdir(parents=True, exist_ok=True)
    program = f"from infercore_triton.hosted import {model_class}\n\nTritonPythonModel = {model_class}\n"
    (folder / "1" / "model.py").write_text(program, "utf-8")
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config, as_utf8=False), "utf-8")


def checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ConfigError(f"A model's name has up to 100 letters, digits, dots, hyphens and underscores, not {name!r}.")
    return name
