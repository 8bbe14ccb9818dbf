"""The HTTP server. Its routes are public, and its Python names are not."""

__all__: list[str] = []
