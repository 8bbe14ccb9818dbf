"""The MLX engine, for Apple silicon. Importing this package does not import MLX."""

import sys

from infercore import EngineConfig, EngineSpec, InferenceEngine, hookimpl

__all__: list[str] = []

INFERCORE_API_VERSION = 1

_FEATURES = (
    *("embedding_scale", "unlike_layers", "parallel", "post_norms", "experts", "shared_expert"),
    *("head_norms", "local_layers", "attention_gate", "gated_delta_net", "tiled_value_heads"),
    *("attention_sinks", "value_norm", "shared_kv", "query_scaling", "latent_attention"),
    *("ungated_shared_expert", "sigmoid_router", "expert_groups", "choice_bias", "expert_scales", "expert_biases"),
    *("expert_norms", "swiglu_oai", "layer_inputs", "layer_scale", "logit_cap"),
)
_ON_METAL, _ELSEWHERE = 80, 10  # on a CPU, every other engine is many times faster


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "mlx",
            _create,
            summary="MLX, for Apple silicon",
            devices=_devices,
            priority=_priority,
            dtypes=("float32", "float16", "bfloat16"),
            quantizations=("none", "int8", "int4"),
            features=_FEATURES,
        )
    ]


def _create(config: EngineConfig) -> InferenceEngine:
    from infercore_mlx.engine import MlxEngine

    return MlxEngine(config)


def _devices() -> list[str]:
    from infercore_mlx.devices import available

    return list(available())


def _priority(device: str | None) -> int:
    return _ON_METAL if sys.platform == "darwin" and device != "cpu" and "metal" in _devices() else _ELSEWHERE
