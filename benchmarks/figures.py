"""How benchmarks report repeated measurements."""

import statistics


def spread(values: list[float], digits: int) -> str:
    """The median, and then the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
