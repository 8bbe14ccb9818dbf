"""What a caller asks of one generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from infercore.contract.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Controls for one request. A sampling control left at None takes the model's default.

    Attributes:
        max_tokens: The most tokens to generate. None runs to the end of the context.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps the k likeliest tokens. 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
        seed: Makes sampling repeatable. None draws a new one.
        n: How many answers to generate for each prompt.
        stop: Strings that end an answer. They are not part of its text.
        ignore_eos: Carries on past end-of-sequence tokens.
        logprobs: Reports each new token's log-probability and this many likeliest alternatives.
        prompt_logprobs: The same for each prompt token after the first.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        self._check("max_tokens", int, 0, math.inf)
        self._check("temperature", float, 0, 100)
        self._check("top_k", int, -1, math.inf)
        self._check("top_p", float, 0, 1)
        self._check("min_p", float, 0, 1)
        self._check("seed", int, -(2**63), 2**64 - 1)
        self._check("n", int, 1, MAX_CHOICES, optional=False)
        self._check("logprobs", int, 0, MAX_LOGPROBS)
        self._check("prompt_logprobs", int, 0, MAX_LOGPROBS)
        if not isinstance(self.ignore_eos, bool):
            raise RequestError(f"ignore_eos must be true or false, not {self.ignore_eos!r:.40}.", "ignore_eos")
        object.__setattr__(self, "stop", _stop_strings(self.stop))

    def _check(self, name: str, kind: type, low: float, high: float, *, optional: bool = True) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        if not (is_number and low <= value <= high):
            noun = "an integer" if kind is int else "a number"
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise RequestError(f"{name} must be {noun} {bounds}, not {value!r:.40}.", name)
        object.__setattr__(self, name, kind(value))  # numpy scalars become plain numbers


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) for string in strings):
        raise RequestError("stop must be a string or a list of strings.", "stop")
    if len(strings) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(strings)} strings, and the limit is {MAX_STOP_STRINGS}.", "stop")
    for string in strings:
        if not 1 <= len(string) <= MAX_STOP_LENGTH:
            raise RequestError(f"A stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(string)}.", "stop")
    return tuple(strings)
