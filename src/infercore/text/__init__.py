"""Tokenizers, chat templates, streaming decode and stop strings."""

__all__: list[str] = []
