"""Chat rendering and output parsing: tool calls, documents and reasoning."""

__all__: list[str] = []
