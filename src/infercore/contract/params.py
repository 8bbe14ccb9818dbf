"""What a caller asks of one generation."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from infercore.contract import checks, structures
from infercore.contract.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_BEAMS = 16  # each needs that many alternatives, and those that are end tokens besides
MAX_DRY_RANGE = 8192

RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 100),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "n": (int, 1, MAX_CHOICES),
    "beam_width": (int, 1, MAX_BEAMS),
    "length_penalty": (float, -10, 10),
    "diversity_rate": (float, 0, 100),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "min_tokens": (int, 0, math.inf),
    "thinking_budget": (int, 0, math.inf),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "dry_multiplier": (float, 0, 100),
    "dry_base": (float, 1, 100),
    "dry_allowed_length": (int, 1, MAX_DRY_RANGE),
    "dry_range": (int, -1, MAX_DRY_RANGE),
}
SHAPES = ("response_format", "regex", "choices")
_SWITCHES = (
    "ignore_eos",
    "stop_on_eol",
    "stop_on_double_eol",
    "add_bos",
    "parallel_tool_calls",
    "continue_final_message",
    "parse_special",
)
_LISTS = {
    "stop": lambda name, value: checks.strings(name, value, most=16, longest=256),
    "stop_token_ids": checks.token_ids,
    "banned_token_ids": checks.token_ids,
    "bad_words": lambda name, value: checks.strings(name, value, most=256, longest=256),
    "choices": lambda name, value: checks.strings(name, value, most=4096, longest=256),
    "dry_sequence_breakers": checks.breakers,
    "logit_bias": checks.biases,
    "logit_processors": structures.named_values,
    "chat_template_kwargs": structures.template_variables,
    "documents": structures.documents,
    "tools": structures.tools,
    "response_format": structures.response_format,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Every control of one request. A sampling control left at None takes the model's default.

    Attributes:
        max_tokens: The most tokens to generate. None runs to the end of the context.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps the k likeliest tokens. 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
        seed: Makes sampling repeatable. None draws a new one.
        n: How many answers to generate for each prompt.
        beam_width: Above 1, beam search takes the place of sampling, and the answers are its best `n`.
        length_penalty: A finished beam's log-probability is divided by its length to this power.
        diversity_rate: In ranking beams, it is taken off once for each likelier token after the same beam.
        logprobs: Reports each new token's log-probability and this many likeliest alternatives.
        prompt_logprobs: The same for each prompt token after the first.
        stop: Strings that end an answer. They are not part of its text.
        stop_token_ids: Tokens that end an answer as an end-of-sequence token does.
        stop_on_eol: Ends an answer at its first line end.
        stop_on_double_eol: Ends an answer at its first empty line.
        ignore_eos: Carries on past end-of-sequence tokens.
        min_tokens: No end token or stop string ends an answer that has fewer tokens.
        thinking_budget: The most tokens of reasoning. It is then closed, and the answer follows.
        repetition_penalty: Divides the logit of each token in the prompt or the answer, or multiplies a negative one.
        presence_penalty: Is taken from the logit of each token in the answer.
        frequency_penalty: The same, once for each time that it is there.
        logit_bias: What to add to some tokens' logits, by id.
        banned_token_ids: Tokens that are never sampled.
        bad_words: Strings that never appear in an answer, however they are cut into tokens.
        dry_multiplier: The penalty for a token that would extend a repetition. 0 turns DRY off.
        dry_base: The penalty grows by this factor with each further token of the repetition.
        dry_allowed_length: Shorter repetitions are not penalised.
        dry_range: How many of the last tokens are searched. 0 and -1 are the most.
        dry_sequence_breakers: Strings and token ids that no repetition includes. Special tokens always are such.
        logit_processors: The options of each plugin's processor to apply, by its name.
        response_format: OpenAI's, of type `json_object` or `json_schema`. In Python, a pydantic class will do.
        regex: A regular expression that the whole answer matches.
        choices: Strings of which the answer is one.
        tools: Functions that the model may call, in OpenAI's form.
        tool_choice: `auto`, `none`, `required`, `{"type": "function", "function": {"name": ...}}`, or `allowed_tools`.
        parallel_tool_calls: Whether an answer may have several calls.
        documents: Passages for the prompt, best first: text, token ids, or objects with a `text` and a `title`.
        suffix: The text that follows the answer, for a model that can fill in the middle.
        add_bos: Whether to put a beginning-of-sequence token before a prompt that lacks one. None is up to the model.
        chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
        continue_final_message: Carries on the last message, which is the assistant's, and begins no new one.
        parse_special: Reads special tokens that are spelled in messages, tools and documents as tokens, not as text.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    beam_width: int = 1
    length_penalty: float = 1.0
    diversity_rate: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    thinking_budget: int | None = None

    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    banned_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_range: int = 1024
    dry_sequence_breakers: Sequence[str | int] = ("\n", ":", '"', "*")
    logit_processors: Mapping[str, Any] = field(default_factory=dict, hash=False)

    response_format: Mapping[str, Any] | type | None = field(default=None, hash=False)
    regex: str | None = None
    choices: Sequence[str] = ()
    tools: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    tool_choice: str | Mapping[str, Any] = field(default="auto", hash=False)
    parallel_tool_calls: bool = True

    documents: Sequence[str | Sequence[int] | Mapping[str, str]] = field(default=(), hash=False)
    suffix: str | None = None
    add_bos: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    continue_final_message: bool = False
    parse_special: bool = False

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name)) is None and name in _LISTS:
                object.__setattr__(self, name, {} if default is MISSING else default)
            elif value is not default:
                object.__setattr__(self, name, _checked(name, value))
        object.__setattr__(self, "tool_choice", structures.tool_choice(self.tool_choice, self.tools))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens is more than max_tokens.", "min_tokens")
        if self.n > self.beam_width > 1:
            raise RequestError(f"n is {self.n}, but beam search keeps only beam_width answers, {self.beam_width}.", "n")
        for name in ("length_penalty", "diversity_rate") if self.beam_width == 1 else ():
            if getattr(self, name) != _DEFAULTS[name]:
                raise RequestError(f"{name} is for beam search. Give a beam_width above 1, or leave it out.", name)
        if len(given := [name for name in SHAPES if getattr(self, name)]) > 1:
            raise RequestError(f"Give only one of {' and '.join(given)}.", given[1])


_DEFAULTS = {each.name: each.default for each in fields(SamplingParams)}
CONTROLS = tuple(_DEFAULTS)
PROMPT_CONTROLS = (
    "tools",
    "tool_choice",
    "documents",
    "suffix",
    "add_bos",
    "chat_template_kwargs",
    "continue_final_message",
    "parse_special",
)
"""Those that change what the model is given."""


def amended(params: SamplingParams, **changes: Any) -> SamplingParams:
    """Do as `dataclasses.replace` does, for values that have been checked. The others are shared, not copied."""
    vars(other := copy(params)).update(changes)
    return other


def _checked(name: str, value: Any) -> Any:
    if name in RANGES:
        return checks.number(name, value, *RANGES[name])
    if name in _SWITCHES and not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {value!r:.40}.", name)
    if name == "regex":
        return checks.text(name, value, 1, 16_384)
    if name == "suffix":
        return checks.text(name, value, 0, math.inf) or None
    return _LISTS[name](name, value) if name in _LISTS else value
