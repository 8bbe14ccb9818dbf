"""Sampling on the host, in numpy."""

from infercore.sampling.sampler import NumpySampler

__all__ = ["NumpySampler"]
