"""A decoder-only transformer as data. A family makes one, and each backend has one decoder that reads it."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal, TypeAlias

from infercore.contract import Shard
from infercore.models.config import Config
from infercore.models.names import WeightNames
from infercore.models.rope import Rotary

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class NormSpec:
    """`rms` divides by the root mean square. `layer` subtracts the mean first."""

    kind: Literal["rms", "layer"]
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention, where groups of query heads share a key and value head. `scale` multiplies the scores.

    With a `window`, a position sees only that many, counting itself.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Each position goes through the `chosen` likeliest of `count` MLPs, by the softmax of the router's logits.

    Their results are added, each times its probability. With `renormalise`, those first are scaled to add up to 1.
    """

    count: int
    chosen: int
    renormalise: bool


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """`down(activation(up(x)))`, or if gated, `down(activation(gate(x)) * up(x))`. With experts, each is such."""

    size: int
    activation: Activation
    gated: bool
    experts: ExpertsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Each layer is `x += attention(norm(x))`, then `x += mlp(norm(x))`. The logits are `head(norm(x))`.

    A model may depart from that in these ways, which are its `features`:

        embedding_scale: The embedding's rows are multiplied by it.
        local_layers: Those layers have `local_attention`, with a window and perhaps other rotary positions.
        head_norms: Each query and key head has an RMS norm, with the gain `query_norm` or `key_norm`, before it turns.
        post_norms: The attention's and the MLP's results each have a norm, before they are added to `x`.
        parallel: There is no `mlp_norm`. The MLP reads what the attention reads.
        experts: See `MlpSpec`.
    """

    n_layers: int
    hidden_size: int
    vocab_size: int
    context_length: int
    norm: NormSpec
    attention: AttentionSpec
    mlp: MlpSpec
    names: WeightNames
    embedding_scale: float = 1
    local_attention: AttentionSpec | None = None
    local_layers: frozenset[int] = frozenset()

    def attention_of(self, layer: int) -> AttentionSpec:
        """All layers have the same sizes."""
        return self.local_attention if self.local_attention and layer in self.local_layers else self.attention

    def tensors(self, shard: Shard, present: Container[str]) -> list[str]:
        """Return the name of every tensor that `shard` reads, of a checkpoint with the tensors `present`."""
        return self.names.tensors(shard, self.mlp.experts.count if self.mlp.experts else 0, present)

    @property
    def features(self) -> frozenset[str]:
        """An engine is given only a model whose features it has declared."""
        used = {
            "embedding_scale": self.embedding_scale != 1,
            "local_layers": self.local_layers or self.attention.window,
            "head_norms": self.names.query_norm,
            "post_norms": self.names.attention_post_norm or self.names.mlp_post_norm,
            "parallel": self.names.mlp_norm is None,
            "experts": self.mlp.experts,
        }
        return frozenset(name for name, is_used in used.items() if is_used)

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
        mlps, routes = (self.mlp.experts.count,) * 2 if self.mlp.experts else (1, 0)
        width = self.qkv_size + self.attention.query_size + routes + mlps * (self.mlp_in_size + self.mlp.size)
        return self.hidden_size * width

    @property
    def idle_parameters(self) -> int:
        """How many of those are in the experts that one position does not use."""
        idle = self.mlp.experts.count - self.mlp.experts.chosen if self.mlp.experts else 0
        return idle * self.hidden_size * (self.mlp_in_size + self.mlp.size)

    @property
    def activation_width(self) -> int:
        """How many numbers one position has in a layer's projections, for estimates of memory."""
        experts = self.mlp.experts
        return self.qkv_size + (experts.chosen * (self.mlp_in_size + self.hidden_size) if experts else self.mlp_in_size)


@dataclass(frozen=True)
class Family:
    """Makes the spec of every checkpoint whose `config.json` has this `model_type`."""

    model_type: str
    read: Callable[[Config], DecoderSpec]
