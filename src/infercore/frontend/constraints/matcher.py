"""Compiles grammars with llguidance, and follows an answer through one."""

import asyncio
import re
import subprocess
import sys
from collections.abc import Sequence
from copy import copy
from functools import partial

import llguidance
import numpy as np

from infercore.contract import Array, OverloadedError, RequestError
from infercore.frontend.constraints import trial
from infercore.frontend.constraints.grammar import Grammar
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.frontend.offload import Lane

_GRAMMARS_KEPT = 32
_COMPILED_AT_ONCE = 2
_TRIAL_S = 20
_LONGEST_FAULT = 300


class GrammarMatcher:
    """One answer's place in a grammar.

    Attributes:
        allowed: A bool for each token that may come next.
        may_end: Whether the text so far is a whole answer.
    """

    def __init__(self, matcher: llguidance.LLMatcher, size: int, param: str) -> None:
        self._matcher, self._size, self._param = matcher, size, param
        self._is_shared = False
        self.allowed: Array
        self._look_ahead()

    def copy(self) -> "GrammarMatcher":
        """A large grammar is slow to copy, so that waits until one of the two moves."""
        self._is_shared = True
        return copy(self)

    def accept(self, token: int) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._param, self._matcher.get_error())
        flags = np.unpackbits(bits, count=self._size + 1, bitorder="little").view(bool)
        self.allowed, self.may_end = flags[:-1], bool(flags[-1])


class GrammarCompiler:
    """Making one holds Python's lock while the vocabulary is indexed. Compiling leaves the event loop free."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._size = len(lexicon.pieces)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(lexicon)))
        self._lanes = {True: Lane(_COMPILED_AT_ONCE), False: Lane(_COMPILED_AT_ONCE)}  # by `is_simple`
        self._outcomes: dict[Grammar, asyncio.Future[GrammarMatcher | str]] = {}  # the last used last

    async def start(self, grammar: Grammar) -> GrammarMatcher:
        """Requests with the same grammar share its compilation, and a fault that is the grammar's own."""
        begin = partial(self._outcome, grammar)
        outcome = await (
            asyncio.shield(begin()) if grammar in self._outcomes else self._lanes[grammar.is_simple].take(begin)
        )
        if isinstance(outcome, str):
            raise RequestError(outcome, grammar.param)
        return outcome

    def _outcome(self, grammar: Grammar) -> "asyncio.Future[GrammarMatcher | str]":
        def forget_failure(done: "asyncio.Future[GrammarMatcher | str]") -> None:
            if done.cancelled() or done.exception():
                self._outcomes.pop(grammar, None)

        if (outcome := self._outcomes.pop(grammar, None)) is None:
            outcome = asyncio.get_running_loop().run_in_executor(None, self._compile, grammar)
            outcome.add_done_callback(forget_failure)
        self._outcomes[grammar] = outcome
        if len(self._outcomes) > _GRAMMARS_KEPT:
            del self._outcomes[next(iter(self._outcomes))]
        return outcome

    def _compile(self, grammar: Grammar) -> GrammarMatcher | str:
        """Return a fault of the grammar's own. Raise one that a busy machine may have caused."""
        if not grammar.is_simple and (fault := _try_out(grammar)):
            return str(_refusal(grammar.param, fault))
        try:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=limits)
            return GrammarMatcher(matcher, self._size, grammar.param)
        except RequestError as error:
            return str(error)


class _Vocabulary:
    """What llguidance asks of a tokenizer. The end is an id past the real ones, which each request maps to its own."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon) -> None:
        self.eos_token_id = len(lexicon.pieces)
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate([*lexicon.pieces, b""])]
        self.special_token_ids = [*lexicon.special, self.eos_token_id]

    def __call__(self, _: bytes) -> Sequence[int]:
        return []  # only forcing would encode text


def _try_out(grammar: Grammar) -> str:
    try:
        done = subprocess.run(
            [sys.executable, trial.__file__],
            input=grammar.lark.encode(),
            capture_output=True,
            timeout=_TRIAL_S,
            check=True,
        )
    except (subprocess.TimeoutExpired, OSError):
        raise OverloadedError(f"The machine is too busy to compile {grammar.param}. Try again soon.") from None
    except subprocess.CalledProcessError:
        raise _refusal(grammar.param, "It is too large or too intricate to compile") from None
    return done.stdout.decode()


def _refusal(param: str, fault: str) -> RequestError:
    """llguidance's places and excerpts are of the grammar, which the caller never wrote."""
    words = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", fault, flags=re.DOTALL).split()
    reason = " ".join(words).replace("NoExtensionBias", "No text can match it").rstrip(".")
    if len(reason) > _LONGEST_FAULT:
        reason = f"{reason[: _LONGEST_FAULT // 2]} ... {reason[-_LONGEST_FAULT // 2 :]}"
    return RequestError(f"{param} cannot be enforced: {reason}.", param)
