"""Chat rendering, output parsers, grammars, and the processing of inputs and outputs: all that handles text."""

from infercore.frontend.chat.reading import ToolCall, ToolCallDelta
from infercore.frontend.generation import Generation
from infercore.frontend.pooling import Pooled, Ranked
from infercore.frontend.results import Choice, Delta, Result, Score, Usage

__all__ = ["Choice", "Delta", "Generation", "Pooled", "Ranked", "Result", "Score", "ToolCall", "ToolCallDelta", "Usage"]
