"""A decoder-only transformer as data. A family makes one, and each backend has one decoder that reads it."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal, TypeAlias

from infercore.contract import Shard
from infercore.models.config import Config
from infercore.models.rotary import Rotary

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class NormSpec:
    """`rms` divides by the root mean square. `layer` subtracts the mean first."""

    kind: Literal["rms", "layer"]
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention, where groups of query heads share a key and value head. `scale` multiplies the scores."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """`down(activation(up(x)))`, or if gated, `down(activation(gate(x)) * up(x))`."""

    size: int
    activation: Activation
    gated: bool


@dataclass(frozen=True)
class Stored:
    """Where a checkpoint keeps `{name}.weight`, and perhaps `{name}.bias`. `{layer}` stands for the layer's index.

    A matrix is stored as `[out, in]`, or as `[in, out]` if it is `transposed`.
    """

    name: str
    bias: bool = False
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The checkpoint's name for each weight.

    Attributes:
        positions: A learned table that is added to the embedding.
        qkv: The query, key and value projections, or one that holds them in that order.
        mlp_in: The gate, if there is one, and the up projection, or one that holds them in that order.
        head: The same as `embedding` when the two are tied.
        optional_prefix: What a checkpoint that was saved without its head leaves off every name.
    """

    embedding: Stored
    positions: Stored | None = None
    attention_norm: Stored
    qkv: tuple[Stored, ...]
    attention_out: Stored
    mlp_norm: Stored
    mlp_in: tuple[Stored, ...]
    mlp_out: Stored
    final_norm: Stored
    head: Stored
    optional_prefix: str = ""

    def tensors(self, shard: Shard, present: Container[str]) -> list[str]:
        """Return the name of every tensor that `shard` reads, of a checkpoint with the tensors `present`."""
        each_layer = (self.attention_norm, *self.qkv, self.attention_out, self.mlp_norm, *self.mlp_in, self.mlp_out)
        ends = [self.embedding, self.positions] * shard.is_first_layer()
        ends += [self.final_norm, self.head] * shard.is_last_layer()
        parts = [(part, 0) for part in ends if part] + [(part, layer) for layer in shard.layers for part in each_layer]
        names = []
        for part, layer in parts:
            weight, bias, *of_packed = (
                self.as_stored(f"{part.name.format(layer=layer)}.{kind}", present)
                for kind in ("weight", "bias", "scales", "biases")
            )
            names += [weight, *[bias] * part.bias, *(name for name in of_packed if name in present)]
        return list(dict.fromkeys(names))

    def as_stored(self, name: str, present: Container[str]) -> str:
        """Return the name under which a checkpoint with the tensors `present` has this one."""
        short = name.removeprefix(self.optional_prefix)
        return short if short in present else name


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Each layer is `x += attention(norm(x))`, then `x += mlp(norm(x))`. The logits are `head(norm(x))`."""

    n_layers: int
    hidden_size: int
    vocab_size: int
    context_length: int
    norm: NormSpec
    attention: AttentionSpec
    mlp: MlpSpec
    names: WeightNames

    @property
    def mlp_in_size(self) -> int:
        """The width of the gate and up projections together."""
        return self.mlp.size * (2 if self.mlp.gated else 1)

    @property
    def qkv_size(self) -> int:
        """The width of the query, key and value projections together."""
        return self.attention.query_size + 2 * self.attention.kv_size

    @property
    def layer_parameters(self) -> int:
        """How many numbers one layer's matrices hold."""
        return self.hidden_size * (self.qkv_size + self.attention.query_size + self.mlp_in_size + self.mlp.size)


@dataclass(frozen=True)
class Family:
    """Makes the spec of every checkpoint whose `config.json` has this `model_type`."""

    model_type: str
    read: Callable[[Config], DecoderSpec]
