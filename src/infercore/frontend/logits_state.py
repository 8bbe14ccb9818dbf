"""Each sequence's penalties, bans and grammar. They are kept on the head node, so that a stage needs no history."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from infercore.contract import Array, RequestError, SamplingParams
from infercore.contract.params import MAX_DRY_RANGE
from infercore.frontend.constraints.bad_words import BadWords
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.frontend.constraints.thinking_budget import ThinkingBudget
from infercore.sampling import LogitProcessor, Steering
from infercore.sampling.dry import dry_penalties

if TYPE_CHECKING:
    from infercore.frontend.constraints.matcher import GrammarMatcher

STEERING_CONTROLS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier", "logit_bias"),
    *("logit_processors", "banned_token_ids", "bad_words", "min_tokens"),
)


def steering_controls(params: SamplingParams) -> list[str]:
    """Name the controls in use that need logits, other than a grammar."""
    is_neutral = {"repetition_penalty": params.repetition_penalty == 1}
    return [name for name in STEERING_CONTROLS if getattr(params, name) and not is_neutral.get(name)]


@dataclass(frozen=True, kw_only=True)
class LogitsRules:
    """What all of a request's answers share.

    Attributes:
        biased: The ids of `logit_bias`, whose values are `biases`.
        permitted: A bool for each token, unless none is banned for good.
        breakers: The tokens that end a repetition by themselves.
    """

    params: SamplingParams
    vocab_size: int
    end_ids: frozenset[int]
    lexicon: Lexicon
    biased: Array
    biases: Array
    permitted: Array | None
    bad_words: BadWords | None
    breakers: frozenset[int]
    matcher: "GrammarMatcher | None"
    budget: ThinkingBudget | None = None
    processors: Mapping[str, LogitProcessor]

    @cached_property
    def end_bits(self) -> Array:
        ids, is_end = np.fromiter(self.end_ids, np.int64), np.zeros(self.vocab_size, bool)
        is_end[ids[ids < self.vocab_size]] = True
        return np.packbits(is_end, bitorder="little")

    @cached_property
    def permitted_bits(self) -> Array:
        permitted = np.ones(self.vocab_size, bool) if self.permitted is None else self.permitted
        return np.packbits(permitted, bitorder="little")


class LogitsState:
    """One sequence's steering, kept up to date token by token. Each answer follows a copy of its prompt's.

    Attributes:
        steering: For the next token. None leaves it to the plain sampler.
        is_complete: The grammar allows nothing more.
    """

    def __init__(self, rules: LogitsRules, prompt: Sequence[int]) -> None:
        params = rules.params
        self.steering: Steering | None = None
        self.is_complete = False
        self._rules, self._params = rules, params
        self._matcher, self._budget = rules.matcher, rules.budget
        self._generated = 0
        self._window = list(prompt[-MAX_DRY_RANGE:]) if params.dry_multiplier else []
        self._history: Array = np.array(prompt if params.logit_processors else (), np.uint32)
        self._tail = b""
        penalty = params.repetition_penalty or 1
        self._penalties = Steering(
            repeated=np.fromiter(set(prompt) if penalty != 1 else (), np.uint32),
            repetition_penalty=penalty,
            biased=rules.biased,
            biases=rules.biases,
            allowed=np.empty(0, np.uint8) if rules.permitted is None else rules.permitted_bits,
            installed=rules.processors,
            advances=True,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
        )
        self._steer()

    def copy(self) -> "LogitsState":
        other = copy(self)
        other._window = copy(self._window)
        other._matcher = self._matcher and self._matcher.copy()
        return other

    def accept(self, token: int) -> None:
        """Move past a token of the answer. It raises a RequestError if the request then allows no other."""
        if self._budget is not None:
            self._budget = self._budget.after(token)
        elif self.steering is None or self.steering.advances:
            self.steering = self.steering and self.steering.after(token)
            return
        self._generated += 1
        self._penalties = self._penalties.after(token)
        if self._params.dry_multiplier:
            self._window.append(token)
        if self._params.logit_processors:
            self._history = np.append(self._history, np.uint32(token))
        if bad_words := self._rules.bad_words:
            self._tail = (self._tail + self._rules.lexicon.pieces[token])[-bad_words.reach :]
        if self._matcher is not None:
            self._matcher.accept(token)
        self._steer()

    def _steer(self) -> None:
        rules, params, penalties = self._rules, self._params, self._penalties
        is_short = self._generated < params.min_tokens
        is_masked = is_short or self._matcher is not None or rules.permitted is not None
        allowed = self._allowed(is_short) if is_masked else penalties.allowed
        is_near_budget = self._budget is not None and self._budget.is_near
        if (forced := self._budget.forced_token if self._budget else None) is not None:
            allowed = np.packbits(np.arange(rules.vocab_size) == forced, bitorder="little")
        is_stepwise = is_short or is_near_budget or self._matcher or rules.bad_words
        if is_stepwise or params.dry_multiplier or params.logit_processors:
            biased, biases = self._with_dry() if params.dry_multiplier else (penalties.biased, penalties.biases)
            self.steering = Steering(
                repeated=penalties.repeated,
                repetition_penalty=penalties.repetition_penalty,
                biased=biased,
                biases=biases,
                processors=params.logit_processors,
                history=self._history,
                allowed=allowed,
                installed=rules.processors,
            )
        else:
            self.steering = penalties if set(steering_controls(params)) - {"min_tokens"} else None

    def _with_dry(self) -> tuple[Array, Array]:
        """Return `biased` and `biases` with DRY's penalties. A token's penalties are summed before they are rounded."""
        params, penalties = self._params, self._penalties
        window = self._window[-(params.dry_range if params.dry_range > 0 else MAX_DRY_RANGE) :]
        texts = [each.encode() for each in params.dry_sequence_breakers if isinstance(each, str)]
        longest = self._rules.lexicon.count_after(window, texts)  # a breaker may span tokens
        settings = params.dry_multiplier, params.dry_base, params.dry_allowed_length
        dry = dry_penalties(window, *settings, self._rules.breakers, longest)
        if not dry:
            return penalties.biased, penalties.biases
        biases, first = penalties.biases.copy(), len(self._rules.biased)
        for index in np.flatnonzero(np.isin(penalties.biased[first:], list(dry))):
            counted = params.presence_penalty + params.frequency_penalty * int(penalties.counts[index])
            biases[first + index] = -(counted + dry.pop(int(penalties.biased[first + index])))
        return (
            np.append(penalties.biased, np.fromiter(dry, np.uint32)),
            np.append(biases, -np.fromiter(dry.values(), np.float32)),
        )

    def _allowed(self, is_short: bool) -> Array:
        """Return the mask. It is worked out on packed bits, and from the tokens that each rule names."""
        rules, matcher = self._rules, self._matcher
        allowed = rules.permitted_bits.copy() if matcher is None else np.packbits(matcher.allowed, bitorder="little")
        if is_short or not (matcher is None or matcher.may_end):
            allowed &= ~rules.end_bits
        elif matcher is not None:
            allowed |= rules.end_bits
        if matcher is not None and rules.permitted is not None:
            allowed &= rules.permitted_bits
        if rules.bad_words is not None:
            _clear(allowed, rules.bad_words.after(self._tail))
        self.is_complete = matcher is not None and matcher.may_end and not (allowed & ~rules.end_bits).any()
        if not (self.is_complete or np.count_nonzero(allowed)):
            raise RequestError("No token is allowed next. Loosen the format, the bans, stop_token_ids or min_tokens.")
        return allowed


def _clear(bits: Array, tokens: Sequence[int]) -> None:
    if tokens:
        ids = np.array(tokens)
        np.bitwise_and.at(bits, ids >> 3, ~(1 << (ids & 7)).astype(np.uint8))
