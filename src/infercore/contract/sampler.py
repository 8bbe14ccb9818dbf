"""How the last stage turns logits into a token."""

from dataclasses import dataclass
from typing import Protocol

from infercore.contract.arrays import Array


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """One sequence's sampling controls, with every default filled in.

    Attributes:
        seed: An unsigned 64-bit integer.
        choice: Which of a prompt's `n` answers this is.
        vocab_size: Ids from here up are padding, and are never sampled. None allows all.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    prompt_length: int = 0
    vocab_size: int | None = None

    @property
    def is_greedy(self) -> bool:
        # Dividing by less would overflow float32, and only exact ties could differ from greedy.
        return self.temperature < 1e-6


class Sampler(Protocol):
    """Chooses the token at one position of one sequence.

    The choice is a pure function of the sampler and the logits, so a replay draws the same token. Unless it
    `is_steered`, `settings` and `position` say it all, and an engine may draw on its own device without `sample`.
    """

    @property
    def settings(self) -> SamplerSettings: ...

    @property
    def position(self) -> int:
        """The index that the new token will have, counting the prompt."""

    @property
    def is_steered(self) -> bool:
        """Whether penalties, masks or the like apply too, so that only `sample` can choose."""

    def sample(self, logits: Array) -> Array:
        """Take float logits `(..., V)` and return the token that follows the last position, as int64 `(1,)`."""
