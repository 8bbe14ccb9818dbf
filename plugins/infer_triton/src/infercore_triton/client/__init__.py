"""The engine, which calls a model on a Triton server."""
