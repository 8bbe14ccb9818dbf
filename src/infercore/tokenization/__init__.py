"""The tokenizers, and their chat templates."""

__all__: list[str] = []
