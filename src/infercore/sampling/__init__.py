"""Sampling on the host, in numpy."""

from infercore.sampling.beams import Beam, BeamSearch
from infercore.sampling.noise import noise_key
from infercore.sampling.processors import LogitProcessor
from infercore.sampling.sampler import NumpySampler
from infercore.sampling.steering import Steering

__all__ = ["Beam", "BeamSearch", "LogitProcessor", "NumpySampler", "Steering", "noise_key"]
