"""Which tokens may come next, given what the answer's text must or must not be."""

__all__: list[str] = []
