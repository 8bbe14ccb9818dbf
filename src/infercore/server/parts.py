"""One answer as a run of blocks, which is how Anthropic's messages and OpenAI's responses see it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TypeAlias

from infercore.frontend import Delta, Generation, ToolCallDelta

_Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """`text` grows while the block is open. A call's is its arguments, and `call` is the first piece of them.

    Attributes:
        is_whole: False for a call that has not ended. If it is closed so, it was cut off or broken.
    """

    index: int
    kind: _Kind
    call: ToolCallDelta | None = None
    text: str = ""
    is_whole: bool = True


_Step: TypeAlias = tuple[Literal["open", "add", "close"], Block, str]


class Blocks:
    """Iterating gives `open`, then `add` with each piece of text, then `close`, for one block after another.

    Attributes:
        last: The latest delta, which in the end has the finish reason.
        reasoning_tokens: How many tokens had come by the last of the reasoning.
    """

    def __init__(self, generation: Generation) -> None:
        self.all: list[Block] = []
        self.last = Delta(0, "")
        self.reasoning_tokens = 0
        self._generation = generation
        self._open: Block | None = None

    async def __aiter__(self) -> AsyncIterator[_Step]:
        async for last in self._generation:
            self.last, block = last, self._open
            if last.reasoning_content:
                self.reasoning_tokens = self._generation.usage.completion_tokens
            elif block is not None and block.kind == "text" and last.text and not last.tool_call_deltas:
                block.text += last.text
                yield "add", block, last.text
                continue
            for step in self._steps(last):
                yield step
        for step in self._close():
            yield step

    async def whole(self) -> list[Block]:
        """Wait for the answer, and return its blocks but for broken calls, whose markup is in the text."""
        async for _ in self:
            pass
        return [block for block in self.all if block.is_whole]

    def _steps(self, delta: Delta) -> Iterator[_Step]:
        """A block cannot be opened twice, so the rest of an open call goes before any text that came with it."""
        begun = self._open and self._open.call and self._open.call.index
        yield from self._add_calls([each for each in delta.tool_call_deltas if each.index == begun], delta)
        if delta.reasoning_content:
            yield from self._add("reasoning", delta.reasoning_content)
        if delta.text:
            yield from self._add("text", delta.text)
        yield from self._add_calls([each for each in delta.tool_call_deltas if each.index != begun], delta)

    def _add_calls(self, pieces: list[ToolCallDelta], delta: Delta) -> Iterator[_Step]:
        for key, own in groupby(pieces, lambda piece: piece.id):
            for piece in own:
                yield from self._add("call", piece.arguments, piece)
            if any(call.id == key for call in delta.tool_calls):
                self.all[-1].is_whole = True
                yield from self._close()

    def _add(self, kind: _Kind, text: str, call: ToolCallDelta | None = None) -> Iterator[_Step]:
        block = self._open
        if block is None or block.kind != kind or (call and block.call and call.index != block.call.index):
            yield from self._close()
            self._open = block = Block(len(self.all), kind, call, is_whole=call is None)
            self.all.append(block)
            yield "open", block, ""
        if text:
            block.text += text
            yield "add", block, text

    def _close(self) -> Iterator[_Step]:
        block, self._open = self._open, None
        if block is not None:
            yield "close", block, ""
