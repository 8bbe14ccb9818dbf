"""The request fields of llama.cpp and vLLM: other names for our controls, and features that infercore lacks."""

from collections.abc import Mapping
from typing import Any

from infercore.contract import RequestError
from infercore.server.json_body import parse_json

ALIASES = {
    # llama.cpp
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "dry_penalty_last_n": "dry_range",
    "json_schema": "response_format",
    "reasoning_budget_tokens": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    # vLLM
    "add_special_tokens": "add_bos",
    "guided_json": "response_format",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "structured_outputs": "response_format",
    "thinking_token_budget": "thinking_budget",
}

_WITHOUT_EFFECT = {
    *("cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling", "sse_ping_interval"),
    *("timings_per_token", "return_progress", "priority", "request_id", "stream_interval", "guided_decoding_backend"),
    # These only tune a feature that is refused below.
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay", "truncation_side"),
}
_UNSUPPORTED: dict[str, list[object]] = {  # with the values that turn each off
    **{name: [0] for name in ("mirostat", "xtc_probability", "dynatemp_range", "n_indent", "n_probs")},
    **{name: [1] for name in ("typical_p", "tfs_z")},
    **{name: [-1, 0] for name in ("top_n_sigma", "t_max_predict_ms")},
    **{name: [-1] for name in ("repeat_last_n", "adaptive_target")},
    **{name: [""] for name in ("grammar", "guided_grammar", "chat_template", "reasoning_budget_message")},
    **{name: [[]] for name in ("lora", "samplers", "allowed_token_ids", "logprob_token_ids", "logits_processors")},
    **{name: [] for name in ("truncate_prompt_tokens", "guided_whitespace_pattern", "structural_tag", "prompt_embeds")},
    **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "echo", "post_sampling_probs")},
    **{name: [False] for name in ("return_tokens", "return_token_ids", "return_tokens_as_token_ids")},
    **{name: [True] for name in ("skip_special_tokens", "add_generation_prompt", "include_reasoning")},
    "min_keep": [0, 1],
    "reasoning_format": ["auto", "deepseek"],
    "repetition_detection": [],
    "cache_salt": [],  # it promises that no other client shares the cached prompt
}
_PENALTIES = {"repeat_penalty": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_CONSTRAINTS = {"json": "guided_json", "regex": "guided_regex", "choice": "guided_choice"}
_BAN = -100


def is_unsupported(name: str) -> bool:
    return name in _UNSUPPORTED


def asks_nothing(name: str, body: Mapping[str, Any]) -> bool:
    """Whether the answer to `body` would be the same without this field."""
    if name == "repeat_last_n" and all(body.get(penalty) in (None, off) for penalty, off in _PENALTIES.items()):
        return True
    if name == "add_generation_prompt" and body.get("continue_final_message") is True:
        return True
    return name in _WITHOUT_EFFECT or body[name] in _UNSUPPORTED.get(name, ())


def as_control(name: str, value: Any) -> tuple[str, Any]:
    """Return the control that a field sets, and its value. `SamplingParams` checks that."""
    control = ALIASES.get(name, name)
    match name, value:
        case _, -1 if control in ("max_tokens", "thinking_budget", "seed"):  # no limit, or a random seed
            return control, None
        case "add_special_tokens", True:  # as the model would have it
            return control, None
        case "dry_penalty_last_n", 0:  # off, and one token cannot repeat itself
            return control, 1
        case "logit_bias", list() if all(isinstance(each, list) and len(each) == 2 for each in value):
            return control, {str(token): _BAN if bias is False else bias for token, bias in value}
        case "structured_outputs", _:
            return _constraint(value)
        case "json_schema" | "guided_json", _:
            return control, _with_schema(parse_json(value, name) if isinstance(value, str) else value)
        case "response_format", {"type": "json_object" | "json_schema", "schema": schema}:
            return control, _with_schema(schema)
    return control, value


def _with_schema(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _constraint(options: object) -> tuple[str, Any]:
    match [(key, value) for key, value in options.items() if value] if isinstance(options, dict) else None:
        case [("json_object", True)]:
            return "response_format", {"type": "json_object"}
        case [(key, value)] if key in _CONSTRAINTS:
            return as_control(_CONSTRAINTS[key], value)
    message = "structured_outputs takes exactly one of json, json_object, regex and choice."
    raise RequestError(message, "structured_outputs", "unsupported_parameter")
