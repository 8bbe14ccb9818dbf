"""Restates the keys and names of Ollama's own files as llama.cpp's converter has them."""

from collections.abc import Mapping
from typing import Any

from infercore import ModelError
from infercore.models import TensorPlace

_GEMMA_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_GEMMA_DEFAULTS = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6}
_GEMMA_SCALING = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
_GEMMA_SCALED_CONTEXT = 131_072  # that of every size but 270M and 1B
_GEMMA_CAP = "gemma3.final_logit_softcapping"
_GEMMA4_ENDINGS = {".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}
_GPT_OSS_ENDINGS = {f".attn_out.{kind}": f".attn_output.{kind}" for kind in ("weight", "bias")}
_GPT_OSS_ENDINGS |= {".attn_sinks": ".attn_sinks.weight"}
_MISTRAL_KEYS = {
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}


def in_usual_layout(
    values: Mapping[str, Any], tensors: Mapping[str, TensorPlace]
) -> tuple[Mapping[str, Any], Mapping[str, TensorPlace]]:
    """Any other file's metadata and tensors come back as they are."""
    match values.get("general.architecture"):
        case "gemma3" if _is_ollamas_gemma(values, tensors):
            return _gemma(values), tensors
        case "gemma4":
            return values, _renamed(tensors, _GEMMA4_ENDINGS)
        case "gptoss":
            return _gpt_oss(values, tensors), _renamed(tensors, _GPT_OSS_ENDINGS)
        case "glm4moelite":
            return _under("deepseek2", values), tensors
        case "mistral3":  # its converter writes an empty name where RoPE has no scaling
            return {_MISTRAL_KEYS.get(key, key): value for key, value in values.items() if value != ""}, tensors
        case "qwen35" | "qwen35moe" as architecture:
            return _qwen(architecture, values), {_qwen_name(name, tensors): place for name, place in tensors.items()}
    return values, tensors


def _renamed(tensors: Mapping[str, TensorPlace], endings: Mapping[str, str]) -> dict[str, TensorPlace]:
    def usual(name: str) -> str:
        return next((name.removesuffix(own) + other for own, other in endings.items() if name.endswith(own)), name)

    return {usual(name): place for name, place in tensors.items()}


def _under(architecture: str, values: Mapping[str, Any]) -> dict[str, Any]:
    own = f"{values['general.architecture']}."
    restated = {key.replace(own, f"{architecture}.", key.startswith(own)): value for key, value in values.items()}
    return restated | {"general.architecture": architecture}


def _gpt_oss(values: Mapping[str, Any], tensors: Mapping[str, TensorPlace]) -> dict[str, Any]:
    if fused := tensors.get("blk.0.ffn_gate_up_exps.weight"):
        raise ModelError(
            f"{fused.file} is Ollama's first form of gpt-oss, whose gates and up projections alternate. Pull it again."
        )
    implied: dict[str, Any] = {"gpt-oss.rope.scaling.type": "yarn"}
    if gates := tensors.get("blk.0.ffn_gate_exps.weight"):
        implied["gpt-oss.expert_feed_forward_length"] = gates.shape[-2:][0]
    return implied | _under("gpt-oss", values)


def _is_ollamas_gemma(values: Mapping[str, Any], tensors: Mapping[str, TensorPlace]) -> bool:
    marks = (*_GEMMA_KEYS, "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
    return any(key in values for key in marks) or any(name.startswith(("v.", "mm.")) for name in tensors)


def _gemma(values: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's engine had Gemma 3's constants built in, so its files leave them out."""
    restated = _GEMMA_DEFAULTS | {_GEMMA_KEYS.get(key, key): value for key, value in values.items()}
    if "gemma3.rope.global.freq_base" in values and values.get(_GEMMA_CAP) == 30:
        del restated[_GEMMA_CAP]  # the converter of that time wrote Gemma 2's cap for a model that has none
    context = values.get("gemma3.context_length")
    is_scaled = isinstance(context, int) and context >= _GEMMA_SCALED_CONTEXT
    return _GEMMA_SCALING | restated if is_scaled else restated


def _qwen(architecture: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """It may count key and value heads for each layer, with 0 for those of Gated DeltaNet."""
    key = f"{architecture}.attention.head_count_kv"
    if not isinstance(counts := values.get(key), list) or len(used := {*counts} - {0}) != 1:
        return values
    return {f"{architecture}.attention.recurrent_layers": [count == 0 for count in counts], **values, key: used.pop()}


def _qwen_name(name: str, tensors: Mapping[str, TensorPlace]) -> str:
    return f"{name}.bias" if name.endswith(".ssm_dt") and f"{name}.bias" not in tensors else name
