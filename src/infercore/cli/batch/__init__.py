"""`infercore run --input`."""

__all__: list[str] = []
