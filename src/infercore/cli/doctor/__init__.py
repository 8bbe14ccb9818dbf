"""`infercore doctor`."""

__all__: list[str] = []
