"""One answer as a run of blocks, which is how Anthropic's messages and OpenAI's responses see it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from infercore.frontend import Delta, Generation, ToolCall


@dataclass
class Block:
    """`text` grows while the block is open. A call's is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None
    text: str = ""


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

    async def __aiter__(self) -> AsyncIterator[tuple[Literal["open", "add", "close"], Block, str]]:
        current: Block | None = None
        async for self.last in self._generation:  # noqa: B020
            last = self.last
            if last.reasoning_content:
                self.reasoning_tokens = self._generation.usage.completion_tokens
            elif current is not None and current.kind == "text" and last.text and not last.tool_calls:
                current.text += last.text
                yield "add", current, last.text
                continue
            pieces = [Block(0, "reasoning", None, self.last.reasoning_content), Block(0, "text", None, self.last.text)]
            for piece in (*pieces, *(Block(0, "call", call, call.arguments) for call in self.last.tool_calls)):
                if not piece.text:
                    continue
                if current is not None and current.kind != piece.kind:
                    yield "close", current, ""
                    current = None
                if current is None:
                    self.all.append(current := Block(len(self.all), piece.kind, piece.call))
                    yield "open", current, ""
                current.text += piece.text
                yield "add", current, piece.text
                if current.call is not None:
                    yield "close", current, ""
                    current = None
        if current is not None:
            yield "close", current, ""
