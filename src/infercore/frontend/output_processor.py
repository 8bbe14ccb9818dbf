"""One answer's tokens, read back as text."""

from functools import partial

from infercore.contract import Tokenizer, TokenLogprob
from infercore.frontend.chat.formats import HARMONY
from infercore.frontend.chat.harmony import HarmonyParser
from infercore.frontend.chat.parser import FormatParser, OutputParser
from infercore.frontend.chat.reading import Reading
from infercore.frontend.chat.response_template import TemplateParser
from infercore.frontend.chat.tool_choice import offered_tools
from infercore.frontend.detokenizer import Detokenizer
from infercore.frontend.input_processor import Request
from infercore.frontend.results import Delta
from infercore.frontend.stops import StopFilter, stop_strings
from infercore.runtime.sequence import FinishReason, Progress
from infercore.tokenization.traits import chat_traits


class OutputProcessor:
    """Tokens are decoded, and in a chat divided into reasoning, content and calls. Stop strings apply to the content.

    Attributes:
        scores: Of the prompt, as far as they have come. Its answers share them.
        length: How many tokens have been read.
        may_stop_at: If it has stop strings, whether these tokens could complete one. Those must be read at once.
    """

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, scores: list[TokenLogprob]) -> None:
        self.scores = scores
        self.length = 0
        self.is_done = False
        self._index, self._request = index, request
        stops = stop_strings(request.params)
        self._decoder, self._stops = Detokenizer(tokenizer), StopFilter(stops)
        self._reader = _reader(request)
        self._has_stops, self._is_filtered = bool(stops), bool(stops or self._reader)
        self.may_stop_at = partial(self._decoder.may_spell, self._stops.last_characters) if stops else None
        self._has_calls = False
        self._usual = vars(Delta(index, "", documents_used=request.prompt.documents_used))
        self._markers = _markers(request, tokenizer)

    @property
    def may_wait(self) -> bool:
        """Whether its next tokens may be read late. If any could end it, the clock would then decide the batches.

        A parser can end it after its one call, or let go of a stop string that it was holding back.
        """
        may_end = self._reader is not None and (self._has_stops or not self._request.params.parallel_tool_calls)
        return self.length > 0 and not may_end

    @property
    def takes_runs(self) -> bool:
        """Whether several steps' tokens may be one delta, which has no order among its reasoning, text and calls."""
        return self._reader is None and self._request.params.logprobs is None

    def read_plain(self, progress: Progress) -> Delta | None:
        """Do as `read` does for the usual step: plain tokens in mid-answer. For any other, do nothing."""
        output = progress.output
        if progress.finish_reason or not self.length or not (len(tokens := output.tokens) == 1 or self._is_run(tokens)):
            return None
        if not (self._markers.keys().isdisjoint(tokens) and (text := self._decoder.push_plain(tokens))):
            return None
        self.length += len(tokens)
        fields = self._usual.copy()
        if self._is_filtered:
            self._take(text, reading := Reading(), is_last=False)
            if reading.pieces or self._is_over:
                return self._delta(progress, reading, len(tokens))
            text, fields["reasoning_content"] = reading.content, reading.reasoning
        fields["text"], fields["tokens"], fields["logprobs"] = text, tokens, output.logprobs
        delta = object.__new__(Delta)  # a frozen dataclass's own __init__ would cost more than all the rest
        object.__setattr__(delta, "__dict__", fields)
        return delta

    async def read(self, progress: Progress) -> Delta:
        output, prompt, params = progress.output, self._request.prompt, self._request.params
        if self.length == 0 and (prompt.chat is None or params.continue_final_message):
            await self._decoder.follow(prompt.tokens)
        reading, before = Reading(), self.length
        for token in output.tokens:
            self.length += 1
            self._take(self._markers.get(token) or await self._decoder.push(token), reading, is_last=False)
            if self._is_over:
                break
        return self._delta(progress, reading, self.length - before)

    def _is_run(self, tokens: tuple[int, ...]) -> bool:
        """Whether reading these as one text is the same as reading them one by one."""
        if self.may_stop_at and (self.length < self._request.params.min_tokens or self.may_stop_at(tokens)):
            return False
        return self.takes_runs

    def _delta(self, progress: Progress, reading: Reading, count: int) -> Delta:
        output, is_first = progress.output, self.length == count
        reason: FinishReason | None = "stop" if self._is_over else progress.finish_reason
        if reason and not self._is_over:
            if self._reader is not None:
                self._reader.is_cut_off = reason != "stop"
            self._take("", reading, is_last=True)
        if reason:
            reading.content += self._stops.flush()
        if self._has_calls and reason == "stop":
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
            tool_call_deltas=tuple(reading.pieces),
            stop_string=self._stops.matched,
            end_logprob=None if self._is_over else progress.end_logprob,
            documents_used=self._request.prompt.documents_used,
        )

    @property
    def _is_over(self) -> bool:
        return self._stops.matched is not None or (self._reader is not None and self._reader.is_done)

    def _take(self, text: str, reading: Reading, *, is_last: bool) -> None:
        if self._reader is not None:
            part = self._reader.push(text, is_last=is_last)
            text, reading.reasoning, reading.calls = (
                part.content,
                reading.reasoning + part.reasoning,
                reading.calls + part.calls,
            )
            reading.pieces += part.pieces
            self._has_calls |= bool(part.calls)
            if self._reader.is_transparent:
                self._reader, self._is_filtered = None, self._has_stops
        reading.content += text if self.length <= self._request.params.min_tokens else self._stops.push(text)


def _reader(request: Request) -> OutputParser | None:
    prompt, params = request.prompt, request.params
    if (chat := prompt.chat) is None:
        return None
    tools, parallel = request.tool_schemas, params.parallel_tool_calls
    if chat.response_template is not None:
        return TemplateParser(chat.response_template, tools, parallel=parallel, reply_start=prompt.reply_start)
    reasoning = chat.reasoning if prompt.is_thinking or chat.may_think(params) else None
    if not (tools or reasoning or chat.format.filler):
        return None
    return (HarmonyParser if chat.format is HARMONY else FormatParser)(
        chat.format,
        reasoning,
        tools,
        parallel=parallel,
        is_thinking=prompt.is_thinking,
        forgives=not request.has_grammar,
    )


def _markers(request: Request, tokenizer: Tokenizer) -> dict[int, str]:
    """Return the special tokens that the parser must see, though decoding leaves them out."""
    if (chat := request.prompt.chat) is None:
        return {}
    if chat.response_template is not None:
        return {token: text for text, token in chat_traits(tokenizer).special_tokens.items()}
    sees_all = chat.format.reasoning or offered_tools(request.params)
    return {token: text for text, token in chat.special.items() if sees_all or text not in chat.format.markers}
