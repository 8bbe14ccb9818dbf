"""What a model would take on one device, known without loading it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class LayerCosts:
    """One layer's bytes.

    Attributes:
        idle_bytes: The part of the weights that one token does not read, as with experts.
        reserved_bytes: What it holds beside its weights, however little is cached.
        token_bytes: One position of its KV cache.
        window: The most positions that it keeps of a sequence. None is all.
        state_bytes: What each sequence and each snapshot takes, however long it is.
    """

    weight_bytes: int
    idle_bytes: int = 0
    reserved_bytes: int = 0
    token_bytes: int = 0
    window: int | None = None
    state_bytes: int = 0

    @property
    def read_bytes(self) -> int:
        """The weights that one token reads."""
        return max(self.weight_bytes - self.idle_bytes, 1)

    def memory(self, tokens: int = 0) -> int:
        """Return its bytes with one sequence of `tokens` positions."""
        cached = min(tokens, self.window or tokens)
        return self.weight_bytes + self.reserved_bytes + self.state_bytes + cached * self.token_bytes


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The planner chooses each machine's layers by these, so a stage that fits by `stage_memory` must load.

    Attributes:
        layer_bytes: One layer's weights, which are read for every token.
        idle_bytes: The part of those that one token does not read, as with experts.
        head_bytes: The same for the LM head, on the last stage.
        first_bytes: What else the first stage holds, such as the embedding.
        last_bytes: What else the last stage holds, such as logits.
        tied_bytes: What is saved when one stage is both.
        stage_bytes: What every stage holds, such as activations.
        cache_bytes: One position of one layer's KV cache.
        device: Where it computes, for display.
        device_memory: The free bytes of a device that has memory of its own. None means the host's.
        bandwidth: The measured bytes of weights that it can read in a second. None has the host measured.
        layers: Each of the model's layers. Without them, all are alike, as `layer_bytes`, `idle_bytes` and
            `cache_bytes` describe. With them, those three describe a layer that is as large as any.
        exchange_bytes: What a member of a group sends of one position's partial sum. 0 is the hidden state in float32.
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
    layers: tuple[LayerCosts, ...] = ()
    exchange_bytes: int = 0

    def with_layers(self, layers: Iterable[LayerCosts]) -> "Costs":
        """Return a copy that has these `layers`."""
        listed = tuple(layers)
        return replace(
            self,
            layers=listed,
            layer_bytes=max(layer.memory() for layer in listed),
            idle_bytes=min(layer.idle_bytes for layer in listed),
            cache_bytes=max(layer.token_bytes for layer in listed),
        )

    def layer(self, index: int) -> LayerCosts:
        if self.layers:
            return self.layers[index]
        return LayerCosts(weight_bytes=self.layer_bytes, idle_bytes=self.idle_bytes, token_bytes=self.cache_bytes)

    def stage_memory(self, layers: range, n_layers: int, tokens: int = 0) -> int:
        """Return the bytes of a stage with these of the model's `n_layers`, and one sequence of `tokens` positions."""
        ends = self.memory(0, first=layers.start == 0, last=layers.stop == n_layers)
        return ends + sum(self.layer(index).memory(tokens) for index in layers)

    def memory(self, layers: int, *, first: bool, last: bool, tokens: int = 0) -> int:
        """Return the most bytes of a stage with that many `layers` that caches `tokens` positions."""
        ends = first * self.first_bytes + last * (self.head_bytes + self.last_bytes) - first * last * self.tied_bytes
        return self.stage_bytes + ends + layers * (self.layer_bytes + tokens * self.cache_bytes)
