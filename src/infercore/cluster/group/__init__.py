"""Tensor parallelism between machines: the links among a group's members, and how they take a step together."""
