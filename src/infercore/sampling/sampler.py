"""The sampler whose results every other implementation must match."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array, EngineError, SamplerSettings
from infercore.sampling.noise import gumbel_noise
from infercore.sampling.steering import Steering
from infercore.sampling.truncation import candidates


@dataclass(frozen=True)
class NumpySampler:
    """Gumbel-max sampling on the host. With the default settings it is greedy."""

    settings: SamplerSettings = SamplerSettings()  # noqa: RUF009
    position: int = 0
    steering: Steering | None = None

    @property
    def is_steered(self) -> bool:
        return self.steering is not None

    def after(self, token: int) -> "NumpySampler":
        """Return the next position's sampler, if this one draws `token`. Any steering must be one that `advances`."""
        return NumpySampler(self.settings, self.position + 1, self.steering and self.steering.after(token))

    def sample(self, logits: Array) -> Array:
        """Take float logits `(..., V)` and return the token that follows the last position, as int64 `(1,)`."""
        settings = self.settings
        last = logits.reshape(-1, logits.shape[-1])[-1, : settings.vocab_size].astype(np.float32, copy=False)
        token = last.argmax()  # this finds a NaN too, if there is one
        if not np.isfinite(last[token]):
            raise EngineError(f"The model gave a logit of {last[token]}. Its weights may be damaged.")
        if self.steering is not None and not (settings.is_greedy and self.steering.keeps_best(int(token))):
            last = self.steering.apply(last, settings.prompt_length)
            token = last.argmax()
            if last[token] == -np.inf:
                raise EngineError("The model gave no chance to any token that the request allows.")
        if not settings.is_greedy:
            with np.errstate(over="ignore"):  # a masked logit may become -inf, as it should
                scaled = (last - last[token]) / np.float32(settings.temperature)
            ids = candidates(scaled, settings)
            token = ids[(scaled[ids] + gumbel_noise(settings.seed, settings.choice, self.position, ids)).argmax()]
        return np.array([token], dtype=np.int64)
