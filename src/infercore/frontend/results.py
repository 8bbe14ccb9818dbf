"""What callers get back."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from infercore.contract import Tokenizer, TokenLogprob
from infercore.frontend.chat.reading import ToolCall, ToolCallDelta
from infercore.frontend.pieces import token_texts
from infercore.runtime.sequence import FinishReason


@dataclass(frozen=True)
class Delta:
    """A piece of one answer. The pieces with one `index`, joined, are its `Choice`.

    Attributes:
        index: Which answer, counting each prompt's `n` in turn.
        text: It may lag behind `tokens`, while a character, a possible stop string or a tool call is unfinished.
        finish_reason: Set on the answer's last piece, as `stop_string` and `end_logprob` may be.
        prompt_logprobs: On the answer's first piece, if asked for: one for each prompt token after the first.
        tool_calls: The calls that are now whole.
        tool_call_deltas: Their arguments as they are written. A call's last piece comes with the call.
    """

    index: int
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None
    _: KW_ONLY
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None
    end_logprob: TokenLogprob | None = None
    documents_used: int = 0
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True)
class Choice:
    """One whole answer.

    Attributes:
        text: In a chat, it leaves out the reasoning and the tool calls.
        tokens: All that were generated but the end token, with those that spelt a stop string.
        finish_reason: `length` if it was cut off, or else `tool_calls` if it has any, or else `stop`.
        stop_string: The one that ended it.
        end_logprob: That of the token that ended it, if log-probabilities were asked for.
    """

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason
    _: KW_ONLY
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str | None = None
    end_logprob: TokenLogprob | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's form, to append to a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text or (None if self.tool_calls else "")}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Usage:
    """Token counts. A prompt counts once, whatever `n` is. `cached_tokens` of it did not have to be computed."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Result:
    """The `n` answers to one prompt. Its properties are the first one's.

    `prompt_tokens` and `prompt_logprobs` leave out the documents that were put before a plain prompt.
    """

    prompt_tokens: tuple[int, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    choices: tuple[Choice, ...]
    usage: Usage
    _: KW_ONLY
    documents_used: int = 0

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

    @property
    def reasoning_content(self) -> str:
        return self.choices[0].reasoning_content

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message


@dataclass(frozen=True, kw_only=True)
class Score:
    """A prompt's tokens, with the text and the natural-log probability of each. Nothing predicts the first."""

    tokens: tuple[int, ...]
    texts: tuple[str, ...]
    logprobs: tuple[float | None, ...]
    documents_used: int = 0

    @property
    def total(self) -> float:
        return sum(logprob or 0.0 for logprob in self.logprobs)


async def score_of(result: Result, tokenizer: Tokenizer) -> Score:
    return Score(
        tokens=result.prompt_tokens,
        texts=tuple(await token_texts(tokenizer, result.prompt_tokens)),
        logprobs=(None, *(each.logprob for each in result.prompt_logprobs)),
        documents_used=result.documents_used,
    )
