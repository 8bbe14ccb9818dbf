"""The streaming output parser: it divides a chat's answer into reasoning, content and tool calls."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from infercore.frontend.chat.calls import FENCE, CallReader
from infercore.frontend.chat.cursor import Cursor, Found, Reader
from infercore.frontend.chat.reading import CallDraft, CallStream, Reading, TextStream
from infercore.frontend.chat.schemas import Schema
from infercore.plugins import ToolFormat

# What turns out not to be a call is read again as text, in which another may begin. In an answer that loops on one,
# that takes quadratic time, so once this many characters have been read again, the rest is text.
_MAX_REREAD = 2**21


@dataclass(frozen=True)
class Reasoning:
    """What opens and closes a model's reasoning."""

    opener: str = "<think>"
    closer: str = "</think>"


class OutputParser:
    """The parts do not depend on how the text is cut. White space around reasoning and calls is left out.

    Markup that does not parse comes back as content. A subclass has the rules, in `_answer`.
    `tools` has the schema of each function's parameters, by its name.

    Attributes:
        is_transparent: All further text would come back at once as content, so it need not be pushed.
        is_cut_off: The model did not end the answer itself. It is set before the last push.
    """

    def __init__(self, tools: Mapping[str, Schema], cursor: Cursor, *, parallel: bool) -> None:
        self.is_transparent = self.is_cut_off = False
        self._tools, self._cursor = tools, cursor
        self._reasoning, self._content = TextStream(), TextStream()
        self._calls = CallStream(math.inf if parallel else 1, self._after_call)
        self._reader = self._answer()
        self._ending: Reading | None = None

    @property
    def is_done(self) -> bool:
        """Whether the one call that was allowed has come, so that the rest does not count."""
        return self._calls.is_full

    def push(self, text: str, *, is_last: bool = False) -> Reading:
        if self.is_done:
            return Reading()
        try:
            if is_last or not self._cursor.pass_on(text):
                self._cursor.feed(text, is_last=is_last)
                next(self._reader)
        except (StopIteration, TimeoutError):
            self.is_transparent = not self.is_done
            self._content.add(self._cursor.rest())
        return self._ending or self._take(with_space=self.is_transparent)

    def _answer(self) -> Reader[None]:
        raise NotImplementedError

    def _after_call(self) -> None:
        self._content.trim()
        if self.is_done:
            self._ending = self._take(with_space=False)

    def _take(self, *, with_space: bool) -> Reading:
        texts = self._reasoning.take(with_space=with_space), self._content.take(with_space=with_space)
        return Reading(*texts, *self._calls.take())


class FormatParser(OutputParser):
    """Reads an answer by a `ToolFormat` and the markers of reasoning. `reasoning` is None if it can have none.

    Attributes:
        is_thinking: The prompt has opened the reasoning.
        forgives: A call may lack its opener, or lie in reasoning. A grammar would not have checked such a call.
    """

    def __init__(
        self,
        layout: ToolFormat,
        reasoning: Reasoning | None,
        tools: Mapping[str, Schema],
        *,
        parallel: bool,
        is_thinking: bool,
        forgives: bool = True,
    ) -> None:
        super().__init__(tools, Cursor(), parallel=parallel)
        self._layout, self._is_thinking, self._forgives = layout, is_thinking, forgives
        self._markup = CallReader(self._cursor, layout, tools, forgives=forgives)
        self._opener = re.escape(reasoning.opener) if reasoning else "(?!)"
        self._closer = re.escape(reasoning.closer) if reasoning else "(?!)"
        self._filler = layout.filler or "(?!)"

    def _answer(self) -> Reader[None]:
        cursor, layout = self._cursor, self._layout
        if self._is_thinking:
            yield from cursor.match(rf"\s*+{self._opener}")  # the model may open it once more
            yield from self._thought()
        while (yield from cursor.until([r"(?=\S)"], self._content.add)):
            if not (found := (yield from cursor.match(f"({self._opener})|{self._closer}|{self._filler}"))):
                break
            self._content.trim()
            if found[1]:
                yield from self._thought()
        if self._tools:
            yield from self._calls_without_opener()
        channels = [f"(?P<thought>{self._opener})|{self._closer}|{self._filler}"] * bool(layout.reasoning)
        channels = channels or [self._filler] * bool(layout.filler)
        while patterns := [*self._call_patterns(), *channels]:
            if not (found := (yield from cursor.until(patterns, self._content.add))):
                return
            if found.re.pattern in channels:
                self._content.trim()
                if found.groupdict().get("thought"):
                    yield from self._thought()
            elif layout.reasoning or layout.opener in found[0] or (self._forgives and self._content.is_at_line_start):
                yield from self._calls_or_content(found)
            else:  # with no opener, it may only be quoted
                self._content.add(found[0])

    def _call_patterns(self) -> list[str]:
        return [self._markup.patterns.first] if self._tools and self._cursor.reread < _MAX_REREAD else []

    def _thought(self) -> Reader[None]:
        """A model may call without closing its reasoning. It may also draft a call there, and then go on."""
        cursor = self._cursor
        closing = self._closer if self._layout.reasoning is None else rf"{self._closer}|{self._filler}"
        self._reasoning.trim()
        while found := (
            yield from cursor.until([closing, *self._call_patterns() * self._forgives], self._reasoning.add)
        ):
            if found.re.pattern == closing:
                break
            cursor.mark()
            draft, patterns = CallDraft(), self._markup.patterns
            head: Found | None = found
            try:
                while head:
                    yield from self._markup.call(head, draft)
                    if not (head := (yield from cursor.match(patterns.further))):
                        yield from cursor.match(patterns.last)
                        head = yield from cursor.match(rf"\s*+(?:{patterns.first})")
                yield from cursor.expect(rf"\s*+(?:{self._closer}\s*+)?\Z")
            except ValueError:
                draft.calls.clear()
            if self._adopt(draft):
                break
            self._reasoning.add(found[0])
        else:
            return
        self._reasoning.trim()
        self._content.trim()

    def _calls_without_opener(self) -> Reader[None]:
        """An answer may be a call in bare JSON, or in a code fence. Unless that is its format, nothing may follow."""
        cursor = self._cursor
        if self._layout.is_bare and (found := (yield from cursor.match(r"(?=\{)"))):
            yield from self._calls_or_content(found)
        elif self._forgives:
            cursor.mark()
            draft, gap = CallDraft(), rf"{FENCE}(?:\[\s*+)?(?=\{{)"
            try:
                while (yield from cursor.match(gap)):
                    yield from self._markup.json_call(draft, needs_arguments=True)
                    gap = r"[\s;,]*(?=\{)"
                if draft.calls:
                    yield from cursor.expect(r"[\s\]]*(?:```\s*+)?\Z")
            except ValueError:
                draft.calls.clear()
            self._adopt(draft)

    def _adopt(self, draft: CallDraft) -> bool:
        """Give its calls. If it has none, go back to where it began."""
        if not draft.calls:
            self._cursor.rewind()
        for name, arguments in draft.calls:
            self._calls.begin(name)
            self._calls.write(arguments)
            self._calls.end()
        return bool(draft.calls)

    def _calls_or_content(self, first: Found) -> Reader[None]:
        cursor, patterns = self._cursor, self._markup.patterns
        head: Found | None = first
        while head:
            cursor.mark()
            begun = self._calls.begun
            try:
                yield from self._markup.call(head, self._calls)
            except ValueError:
                self._content.add(head[0])
                if self._calls.begun == begun:
                    cursor.rewind()
                else:  # a call that its arguments quote must not be run
                    self._content.add(cursor.since_mark())
                    cursor.unmark()
                return
            cursor.unmark()
            self._content.trim()
            head = yield from cursor.match(patterns.further)
        yield from cursor.match(patterns.last)
