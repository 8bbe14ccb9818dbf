"""Samplers with every kind of steering, for engines that apply it on their device."""

import numpy as np

from infercore import LogitProcessor, SamplerSettings
from infercore.sampling import NumpySampler, Steering


def steered_samplers(size):
    """Each kind alone, all together, and none, both greedy and seeded. `size` is the vocabulary's."""
    chance = np.random.default_rng(0)

    def kinds():
        penalty = {"repeated": chance.permutation(size)[: size // 2], "repetition_penalty": chance.choice([0.5, 3])}
        biases = {"biased": chance.integers(0, 20, 60), "biases": chance.normal(0, 4, 60).astype(np.float32)}
        mask = {"allowed": np.packbits(chance.random(size) < 0.1, bitorder="little")}
        flip = {"processors": {"flip": 1}, "installed": {"flip": LogitProcessor("flip", lambda logits, *_: -logits)}}
        return [None, *(Steering(**each) for each in (penalty, biases, mask, flip, penalty | biases | mask))]

    return [
        NumpySampler(SamplerSettings(temperature=seed % 2, top_p=0.9, seed=seed), seed, steering)
        for seed in range(8)
        for steering in kinds()
    ]
