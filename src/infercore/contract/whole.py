"""What is asked of an engine that generates by itself."""

from dataclasses import dataclass

from infercore.contract.sampler import SamplerSettings


@dataclass(frozen=True, kw_only=True)
class WholeRequest:
    """One answer. It uses only the sampling options that the engine listed in `Capabilities.generates`.

    Attributes:
        max_tokens: The most new tokens. It is at least 1.
        end_ids: Each of these ends the answer. It is empty when the request has `ignore_eos`.
        logprobs: Whether each token needs its log-probability.
    """

    prompt: tuple[int, ...]
    max_tokens: int
    settings: SamplerSettings
    end_ids: frozenset[int]
    logprobs: bool = False
