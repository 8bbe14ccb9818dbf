"""A run of consecutive layers of one model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from infercore.contract.errors import ConfigError


@dataclass(frozen=True)
class Shard:
    """Layers `start_layer` to `end_layer`, both included, of a model with `n_layers`.

    The first shard also owns the embedding. The last also owns the final norm and the LM head.
    """

    model_id: str
    start_layer: int
    end_layer: int
    n_layers: int

    def __post_init__(self) -> None:
        if not isinstance(self.model_id, str) or not self.model_id:
            raise ConfigError(f"A shard's model_id must be a non-empty string, not {self.model_id!r}.")
        bounds = (self.start_layer, self.end_layer, self.n_layers)
        if any(type(bound) is not int for bound in bounds):
            raise ConfigError(f"A shard's start_layer, end_layer and n_layers must be integers, not {bounds}.")
        if not 0 <= self.start_layer <= self.end_layer < self.n_layers:
            raise ConfigError(f"A shard needs 0 <= start_layer <= end_layer < n_layers, but they are {bounds}.")

    @property
    def layers(self) -> range:
        """The indexes of this shard's layers in the whole model."""
        return range(self.start_layer, self.end_layer + 1)

    def is_first_layer(self) -> bool:
        """Whether this shard takes token ids, and not hidden states."""
        return self.start_layer == 0

    def is_last_layer(self) -> bool:
        """Whether this shard returns logits, and not hidden states."""
        return self.end_layer == self.n_layers - 1

    def get_layer_count(self) -> int:
        return len(self.layers)

    def overlaps(self, other: "Shard") -> bool:
        """Whether both hold some layer of the same model."""
        return (
            self.model_id == other.model_id
            and self.start_layer <= other.end_layer
            and other.start_layer <= self.end_layer
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Shard":
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in data]:
            raise ConfigError(f"A shard needs {', '.join(missing)}.")
        return cls(**{name: data[name] for name in names})
