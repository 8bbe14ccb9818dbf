"""Anthropic's dialect."""

__all__: list[str] = []
