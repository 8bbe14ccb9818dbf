"""Which machine runs which layers. It is all pure functions, for authors of strategies."""

from infercore.partitioning.problem import Link, Machine, Problem, Share, Strategy

__all__ = ["Link", "Machine", "Problem", "Share", "Strategy"]
