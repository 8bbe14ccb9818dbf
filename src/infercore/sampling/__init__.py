"""Sampling on the host, in numpy."""

from infercore.sampling.noise import noise_key
from infercore.sampling.sampler import NumpySampler

__all__ = ["NumpySampler", "noise_key"]
