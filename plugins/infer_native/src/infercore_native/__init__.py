"""The native engine: infercore's own kernels, for each instruction set of x86-64 and Arm."""

from infercore import EngineConfig, EngineSpec, InferenceEngine, hookimpl

__all__: list[str] = []

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "native",
            _create,
            summary="infercore's own kernels for x86-64 and Arm",
            devices=_devices,
            priority=60,
            quantizations=("none", "int8", "int4"),
            kv_caches=("int8",),
            options=("instructions",),
            tensor_parallel="machines",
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


def _create(config: EngineConfig) -> InferenceEngine:
    from infercore_native.engine import NativeEngine

    return NativeEngine(config)


def _devices() -> list[str]:
    from infercore.engine import cache_dir
    from infercore_native.libraries import choose_instructions, load_kernels

    folder = cache_dir() / "native"
    load_kernels(choose_instructions("best", folder), folder)  # if this fails, another engine is chosen
    return ["cpu"]
