"""The scheduler and the pipeline that it drives. No tensor maths, and no sockets."""

from infercore.runtime.generation import Generation
from infercore.runtime.results import Choice, Delta, Result, Usage

__all__ = ["Choice", "Delta", "Generation", "Result", "Usage"]
