"""What a chat has beyond plain turns: tools, passages and reasoning."""

__all__: list[str] = []
