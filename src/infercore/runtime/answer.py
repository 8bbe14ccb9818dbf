"""One answer's tokens, read back as text."""

from collections.abc import Sequence

from infercore.contract import Tokenizer, TokenLogprob
from infercore.runtime.intake import Order
from infercore.runtime.results import Delta, FinishReason
from infercore.runtime.sequence import Progress
from infercore.text.chat.reading import AnswerReader, Reading
from infercore.text.chat.writing import offered_tools
from infercore.text.stops import StopFilter, stop_strings
from infercore.text.stream import StreamDecoder


class Answer:
    """Tokens are decoded, then cut at a stop string, and then, in a chat, divided into reasoning, content and calls.

    Attributes:
        scores: Of the prompt, as far as they have come.
        length: How many tokens have been read.
    """

    def __init__(self, index: int, order: Order, tokenizer: Tokenizer) -> None:
        self.scores: list[TokenLogprob] = []
        self.length = 0
        self.is_done = False
        self._index, self._order = index, order
        self._decoder, self._stops = StreamDecoder(tokenizer), StopFilter(stop_strings(order.params))
        self._reader = _reader(order)
        chat, has_tools = order.prompt.chat, bool(offered_tools(order.params))
        markers = chat.special.items() if chat else ()
        self._markers = {
            token: text for text, token in markers if chat and (has_tools or text not in chat.format.markers)
        }

    async def read(self, progress: Progress) -> Delta:
        output, prompt, params = progress.output, self._order.prompt, self._order.params
        if (is_first := self.length == 0) and (prompt.chat is None or params.continue_final_message):
            await self._decoder.follow(prompt.tokens)
        text, count = await self._decode(output.tokens)
        reason: FinishReason | None = progress.finish_reason if self._stops.matched is None else "stop"
        if reason:
            text += self._stops.flush()
        reading = Reading(content=text)
        if (reader := self._reader) is not None:
            reading = reader.push(text, is_last=reason is not None)
            if reader.is_done or (reader.call_count and reason == "stop"):
                reason = "tool_calls"
        self.is_done = reason is not None
        return Delta(
            self._index,
            reading.content,
            output.tokens[:count],
            output.logprobs[:count],
            tuple(self.scores) if is_first else (),
            reason,
            reasoning_content=reading.reasoning,
            tool_calls=tuple(reading.calls),
            stop_string=self._stops.matched,
            end_logprob=progress.end_logprob,
            documents_used=prompt.documents_used,
        )

    async def _decode(self, tokens: Sequence[int]) -> tuple[str, int]:
        """Return the text up to any stop string, and how many of the tokens that took."""
        text, before = "", self.length
        for token in tokens:
            piece = self._markers.get(token) or await self._decoder.push(token)
            self.length += 1
            text += piece if self.length <= self._order.params.min_tokens else self._stops.push(piece)
            if self._stops.matched is not None:
                break
        return text, self.length - before


def _reader(order: Order) -> AnswerReader | None:
    if (chat := order.prompt.chat) is None:
        return None
    params = order.params
    has_shape = bool(params.regex or params.choices)  # which may itself begin like reasoning
    return AnswerReader(
        chat.format,
        {tool["function"]["name"] for tool in offered_tools(params)},
        parallel=params.parallel_tool_calls,
        is_thinking=order.prompt.is_thinking,
        may_think=not params.continue_final_message and (chat.thinks or not has_shape),
    )
