"""The metadata that llama.cpp's converter would write for a shape of Qwen3 MoE, Qwen3.5, Gemma 4 or gpt-oss."""

from collections.abc import Callable
from typing import Any, TypeAlias

from infercore.models import AttentionSpec, Config, DecoderSpec, GatedDeltaNetSpec

_Keys: TypeAlias = dict[str, Any]


def architecture_keys(spec: DecoderSpec, config: Config) -> tuple[str, _Keys]:
    """Return the architecture, and the keys that go under its name. RoPE is the family's usual one."""
    architecture, own = _ARCHITECTURES[config.get("model_type")]
    last, ffn = spec.attention_of(spec.n_layers - 1), spec.layers[0].ffn
    keys = {
        "block_count": spec.n_layers,
        "context_length": spec.context_length,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": ffn.size,
        "attention.layer_norm_rms_epsilon": spec.norm.epsilon,
        "attention.head_count": last.heads,
        "attention.head_count_kv": last.kv_heads,
        "rope.freq_base": config.number("rope_theta", 1e6),
        **_head_sizes(last),
    }
    if ffn.experts:
        keys |= {"expert_count": ffn.experts.count, "expert_used_count": ffn.experts.chosen}
        keys |= {"expert_feed_forward_length": ffn.size}
    return architecture, keys | own(spec)


def _head_sizes(mixer: AttentionSpec, suffix: str = "") -> _Keys:
    assert mixer.rotary is not None
    sizes = dict.fromkeys((f"attention.key_length{suffix}", f"attention.value_length{suffix}"), mixer.head_dim)
    return sizes | {f"rope.dimension_count{suffix}": 2 * len(mixer.rotary.frequencies)}


def _qwen35(spec: DecoderSpec) -> _Keys:
    linear = next(layer.mixer for layer in spec.layers if isinstance(layer.mixer, GatedDeltaNetSpec))
    pairs = _head_sizes(spec.attention)["rope.dimension_count"] // 2
    return {
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": linear.conv_size,
        "ssm.inner_size": linear.output_size,
        "ssm.state_size": linear.key_dim,
        "ssm.time_step_rank": linear.value_heads,
        "ssm.group_count": linear.key_heads,
    }


def _gemma4(spec: DecoderSpec) -> _Keys:
    mixers, ffns = [spec.attention_of(index) for index in range(spec.n_layers)], [each.ffn for each in spec.layers]
    return {
        "feed_forward_length": [each.experts.shared_size if each.experts else each.size for each in ffns],
        "embedding_length_per_layer_input": spec.layers[0].input_size,
        "final_logit_softcapping": spec.logit_cap,
        "attention.head_count_kv": [each.kv_heads for each in mixers],
        "attention.shared_kv_layers": sum(each.kv_source is not None for each in mixers),
        "attention.sliding_window": mixers[0].window,
        "attention.sliding_window_pattern": [each.window is not None for each in mixers],
        "rope.freq_base_swa": 1e4,
        **_head_sizes(mixers[0], "_swa"),
    }


def _gpt_oss(spec: DecoderSpec) -> _Keys:
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return yarn | {"attention.sliding_window": spec.attention_of(0).window}


_ARCHITECTURES: dict[str, tuple[str, Callable[[DecoderSpec], _Keys]]] = {
    "qwen3_moe": ("qwen3moe", lambda spec: {}),
    "qwen3_5_text": ("qwen35", _qwen35),
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
}
