"""Works out the steering of each next token from the tokens so far. It is on the head, so a stage needs no history."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from infercore.contract import Array, RequestError, SamplingParams
from infercore.contract.params import MAX_DRY_RANGE
from infercore.frontend.constraints.bad_words import BadWords
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.sampling import LogitProcessor, Steering
from infercore.sampling.dry import dry_penalties

if TYPE_CHECKING:
    pass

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
    processors: Mapping[str, LogitProcessor]


class LogitsState:
    """Each answer follows a copy of its prompt's.

    Attributes:
        steering: For the next token. None leaves it to the plain sampler.
        is_complete: The grammar allows nothing more.
    """

    def __init__(self, rules: LogitsRules, prompt: Sequence[int]) -> None:
        self.steering: Steering | None = None
        self.is_complete = False
        self._rules, self._params = rules, rules.params
        self._matcher = rules.matcher
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._seen = set(prompt) if self._params.repetition_penalty not in (None, 1) else None
        self._counts: Counter[int] = Counter()
        self._tail = b""
        self._steer()

    def copy(self) -> "LogitsState":
        twin = copy(self)
        twin._tokens, twin._seen, twin._counts = copy(self._tokens), copy(self._seen), copy(self._counts)
        twin._matcher = self._matcher and self._matcher.copy()
        return twin

    def accept(self, token: int) -> None:
        """Move past a token of the answer. It raises a RequestError if the request then allows no other."""
        self._tokens.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        if bad_words := self._rules.bad_words:
            self._tail = (self._tail + self._rules.lexicon.pieces[token])[-bad_words.reach :]
        if self._matcher is not None:
            self._matcher.accept(token)
        self._steer()

    def _steer(self) -> None:
        params, penalties, allowed = self._params, self._penalties(), self._allowed()
        if allowed is None and not (penalties or params.logit_bias or self._seen or params.logit_processors):
            self.steering = None
            return
        self.steering = Steering(
            repeated=np.fromiter(self._seen or (), np.uint32),
            repetition_penalty=params.repetition_penalty or 1,
            biased=np.append(self._rules.biased, np.fromiter(penalties, np.uint32)),
            biases=np.append(self._rules.biases, -np.fromiter(penalties.values(), np.float32)),
            processors=params.logit_processors,
            history=np.array(self._tokens if params.logit_processors else (), np.uint32),
            allowed=np.empty(0, np.uint8) if allowed is None else np.packbits(allowed, bitorder="little"),
            installed=self._rules.processors,
        )

    def _penalties(self) -> dict[int, float]:
        params = self._params
        counts = self._counts.items() if params.presence_penalty or params.frequency_penalty else ()
        penalties = {token: params.presence_penalty + params.frequency_penalty * count for token, count in counts}
        if params.dry_multiplier:
            window = self._tokens[-(params.dry_range if params.dry_range > 0 else MAX_DRY_RANGE) :]
            texts = [each.encode() for each in params.dry_sequence_breakers if isinstance(each, str)]
            longest = self._rules.lexicon.count_after(window, texts)  # a breaker may span tokens
            settings = params.dry_multiplier, params.dry_base, params.dry_allowed_length
            for token, penalty in dry_penalties(window, *settings, self._rules.breakers, longest).items():
                penalties[token] = penalties.get(token, 0) + penalty
        return penalties

    def _allowed(self) -> Array | None:
        rules, matcher = self._rules, self._matcher
        is_short = len(self._tokens) - self._prompt_length < self._params.min_tokens
        if rules.permitted is None and matcher is None and not is_short:
            return None
        allowed: Array = np.ones(rules.vocab_size, bool) if matcher is None else matcher.allowed.copy()
        ends = [token for token in rules.end_ids if token < rules.vocab_size]
        allowed[ends] = not is_short and (matcher is None or matcher.may_end)
        if rules.permitted is not None:
            allowed &= rules.permitted
        if rules.bad_words is not None:
            allowed[rules.bad_words.after(self._tail)] = False
        choices = np.count_nonzero(allowed)
        self.is_complete = matcher is not None and matcher.may_end and choices == np.count_nonzero(allowed[ends])
        if not (choices or self.is_complete):
            raise RequestError("No token is allowed next. Loosen the format, the bans, stop_token_ids or min_tokens.")
        return allowed
