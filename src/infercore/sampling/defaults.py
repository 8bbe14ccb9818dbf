"""Fills a request's unset sampling controls from the model's `generation_config.json`."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infercore.contract import ModelError, RequestError, SamplerSettings, SamplingParams

logger = logging.getLogger(__name__)

_CONTROLS = ("temperature", "top_k", "top_p", "min_p")
# Settings of transformers' that infercore lacks, each with the value that asks for nothing.
_NEUTRAL_WHEN: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "suppress_tokens"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_new_tokens", "penalty_alpha")),
}


def read_defaults(generation_config: Mapping[str, Any]) -> SamplingParams:
    """Return the sampling controls that the model's authors chose. If they chose greedy, only a penalty counts."""
    for name, neutral in _NEUTRAL_WHEN.items():
        if generation_config.get(name) not in (None, [], neutral):
            logger.warning("generation_config.json suggests %s, which infercore does not apply.", name)
    controls = {name: generation_config[name] for name in _CONTROLS if generation_config.get(name) is not None}
    controls = {"temperature": 1.0, **controls} if generation_config.get("do_sample", bool(controls)) else {}
    try:
        return SamplingParams(**controls, repetition_penalty=generation_config.get("repetition_penalty"))
    except RequestError as error:
        raise ModelError(f"generation_config.json is wrong: {error}") from None


def resolve(
    params: SamplingParams, defaults: SamplingParams, prompt_length: int, vocab_size: int
) -> list[SamplerSettings]:
    """Return the settings of each of a prompt's `n` answers.

    Where neither gives a temperature it is 0, unless the request has a control that only sampling can honour.
    """
    controls = {
        name: value
        for source in (defaults, params)
        for name in _CONTROLS
        if (value := getattr(source, name)) is not None
    }
    truncates = (params.top_k or 0) > 0 or params.top_p not in (None, 1) or bool(params.min_p)
    if truncates or params.seed is not None or params.n > 1:
        controls.setdefault("temperature", 1.0)
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    settings = SamplerSettings(**controls, seed=seed, prompt_length=prompt_length, vocab_size=vocab_size)
    return [replace(settings, choice=choice) for choice in range(params.n)]
