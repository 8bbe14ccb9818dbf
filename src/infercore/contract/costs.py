"""What a model would take on one device, known without loading it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The planner chooses each machine's layers by these, so a stage that fits by `memory` must load.

    Attributes:
        layer_bytes: One layer's weights, which are read for every token.
        idle_bytes: The part of those that one token does not read, as with experts.
        head_bytes: The same for the head, on the last stage.
        first_bytes: What else the first stage holds, such as the embedding.
        last_bytes: What else the last stage holds, such as logits.
        tied_bytes: What is saved when one stage is both.
        stage_bytes: What every stage holds, such as activations.
        cache_bytes: One position of one layer's KV cache.
        device: Where it computes, for display.
        device_memory: The free bytes of a device that has memory of its own. None means the host's.
        bandwidth: The measured bytes of weights that it can read in a second. None has the host measured.
    """

    layer_bytes: int
    idle_bytes: int = 0
    head_bytes: int = 0
    first_bytes: int = 0
    last_bytes: int = 0
    tied_bytes: int = 0
    stage_bytes: int = 0
    cache_bytes: int = 0
    device: str = "cpu"
    device_memory: int | None = None
    bandwidth: float | None = None

    def memory(self, layers: int, *, first: bool, last: bool, tokens: int = 0) -> int:
        """Return the bytes of a stage with `layers` that caches `tokens` positions."""
        ends = first * self.first_bytes + last * (self.head_bytes + self.last_bytes) - first * last * self.tied_bytes
        return self.stage_bytes + ends + layers * (self.layer_bytes + tokens * self.cache_bytes)
