"""What callers get back."""

from dataclasses import dataclass

from infercore.contract import TokenLogprob
from infercore.runtime.sequence import FinishReason


@dataclass(frozen=True)
class Delta:
    """A piece of one answer. The pieces with one `index`, joined, are that answer.

    Attributes:
        index: Which answer: the prompt's index times `n`, plus the choice's.
        text: It may lag behind `tokens`, while a character or a possible stop string is unfinished.
        finish_reason: Set on the answer's last piece: `stop` for an end token or stop string, or else `length`.
        prompt_logprobs: On the answer's first piece, if asked for: one for each prompt token after the first.
    """

    index: int
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Choice:
    """One whole answer. `tokens` leaves out the end token, and includes those that spelt a stop string."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Usage:
    """Token counts. A prompt counts once, whatever `n` is. `cached_tokens` of it did not have to be computed."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Result:
    """The `n` answers to one prompt. `text`, `tokens`, `logprobs` and `finish_reason` are the first one's."""

    prompt_tokens: tuple[int, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    choices: tuple[Choice, ...]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.choices[0].tokens

    @property
    def logprobs(self) -> tuple[TokenLogprob, ...]:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason
