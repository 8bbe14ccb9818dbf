"""The scheduler and the pipeline that it drives. No tensor maths, and no sockets."""

from infercore.runtime.generation import Generation
from infercore.runtime.results import Choice, Delta, Result, Score, Usage
from infercore.text.chat.reading import ToolCall

__all__ = ["Choice", "Delta", "Generation", "Result", "Score", "ToolCall", "Usage"]
