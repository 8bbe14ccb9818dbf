"""Speculative decoding: drafts an answer's next tokens, so that one step can check several."""

__all__: list[str] = []
