"""The ONNX Runtime engine: the tuned CPU path. Importing this package does not import ONNX Runtime."""

import os
from pathlib import Path

from infercore import EngineConfig, EngineSpec, InferenceEngine, ModelInfo, hookimpl
from infercore_onnx.precision import PRECISIONS

__all__: list[str] = []

INFERCORE_API_VERSION = 1

_FEATURES = (
    *("embedding_scale", "experts", "head_norms", "local_layers", "parallel", "post_norms", "unlike_layers"),
    *("attention_sinks", "value_norm", "shared_kv", "query_scaling", "latent_attention", "shared_expert"),
    *("ungated_shared_expert", "sigmoid_router", "expert_groups", "choice_bias", "expert_scales", "expert_biases"),
    *("expert_norms", "swiglu_oai", "layer_inputs", "layer_scale", "logit_cap"),
    *("bidirectional", "normed_stream", "pooling", "token_types"),
)

# ONNX Runtime's own builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "onnx",
            _create,
            summary="ONNX Runtime, tuned for CPUs",
            devices=_devices,
            priority=50,
            quantizations=tuple(PRECISIONS),
            features=_FEATURES,
            files={".onnx": _describe},
        )
    ]


def _create(config: EngineConfig) -> InferenceEngine:
    if config.checkpoint is None:
        from infercore_onnx.exported import ExportedEngine

        return ExportedEngine(config)
    from infercore_onnx.engine import OnnxEngine

    return OnnxEngine(config)


def _describe(path: Path, max_context: int | None) -> ModelInfo:
    from infercore_onnx.exported import describe

    return describe(path, max_context)


def _devices() -> list[str]:
    from infercore_onnx.session import providers

    return list(providers())
