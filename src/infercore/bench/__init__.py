"""Times any engine through the real scheduler. `infercore bench` is its public face."""

__all__: list[str] = []
