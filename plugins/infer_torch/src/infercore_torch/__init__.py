"""The PyTorch engine. Importing this package does not import torch."""

import os
import shutil

from infercore import EngineConfig, EngineSpec, InferenceEngine, hookimpl
from infercore.plugins import Command

__all__: list[str] = []

INFERCORE_API_VERSION = 1

_ON_A_GPU, _ELSEWHERE = 70, 30  # either side of the ONNX engine, which is faster on a CPU


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "torch",
            _create,
            summary="PyTorch, tuned for NVIDIA GPUs",
            devices=_devices,
            priority=_priority,
            dtypes=("float32", "float16", "bfloat16"),
            quantizations=("none", "int8", "int4"),
            options=("kernels", "graphs"),
            tensor_parallel="devices",
            features=(
                *("attention_gate", "embedding_scale", "experts", "gated_delta_net", "head_norms", "local_layers"),
                *("parallel", "post_norms", "shared_expert", "tiled_value_heads", "unlike_layers"),
                *("attention_sinks", "latent_attention", "query_scaling", "shared_kv", "value_norm"),
                *("choice_bias", "expert_biases", "expert_groups", "expert_norms", "expert_scales", "sigmoid_router"),
                *("layer_inputs", "layer_scale", "logit_cap", "swiglu_oai", "ungated_shared_expert"),
                *("bidirectional", "normed_stream", "pooling", "token_types"),
            ),
        )
    ]


@hookimpl
def infercore_commands() -> list[Command]:
    return [Command("torch", _convert, summary="Its 'convert' writes a pytorch_model.bin as safetensors.")]


def _convert(arguments: list[str]) -> None:
    from infercore_torch.convert import run

    run(arguments)


def _create(config: EngineConfig) -> InferenceEngine:
    from infercore_torch.factory import create_engine

    return create_engine(config)


def _devices() -> list[str]:
    from infercore_torch.devices import available

    return available()


def _priority(device: str | None) -> int:
    if device is not None:
        return _ON_A_GPU if device.startswith("cuda") else _ELSEWHERE
    # Importing torch takes seconds, so a machine with no sign of NVIDIA's driver is spared that.
    has_driver = os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi") is not None
    return _ON_A_GPU if has_driver and "cuda" in _devices() else _ELSEWHERE
