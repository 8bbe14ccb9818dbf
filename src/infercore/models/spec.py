"""A transformer as data. A family makes one, and each backend has one decoder that reads it."""

from collections.abc import Callable, Container, Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Literal

from infercore.contract import ModelError, Shard
from infercore.models.config import Config
from infercore.models.layers import LayerSpec, MlpSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import WeightNames
from infercore.models.rope import LongContext


@dataclass(frozen=True)
class NormSpec:
    """`rms` divides by the root mean square. `layer` subtracts the mean first."""

    kind: Literal["rms", "layer"]
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """An embedding, `layers`, and then the logits `head(norm(x))`.

    `attention`, `mlp` and `names` are the short form, for a model whose layers all have the same sizes and tensors.
    Any other is made from one by `with_layers`. What a model has beyond a Llama are its `features`:

        embedding_scale: The embedding's rows are multiplied by it.
        local_layers: Some layers have a sliding window. In the short form they have `local_attention`.
        head_norms: Each query and key head has an RMS norm, with the gain `query_norm` or `key_norm`, before RoPE.
        post_norms: The mixer's and the MLP's results each have a norm, before they are added to `x`.
        parallel: There is no `mlp_norm`. The MLP reads what the attention reads.
        experts: See `ExpertsSpec`, as for `shared_expert`, `ungated_shared_expert`, `sigmoid_router`, `expert_groups`,
            `choice_bias`, `expert_scales` (or a `scale`), `expert_biases` (or the router's) and `expert_norms`.
        unlike_layers: Only `layers` describes the layers. The short form does not.
        attention_gate: See `AttentionSpec`, as for `attention_sinks`, `value_norm`, `shared_kv` and `query_scaling`.
        latent_attention: See `LatentAttentionSpec`.
        gated_delta_net: See `GatedDeltaNetSpec`, whose `is_tiled` needs `tiled_value_heads`.
        swiglu_oai: See `MlpSpec`.
        layer_inputs: See `LayerSpec`, as for `layer_scale`.
        logit_cap: The logits become `logit_cap * tanh(logits / logit_cap)`.
        pooling: It `pools`: there is no LM head, and the last stage gives `norm(x)` in place of logits.
        bidirectional: See `AttentionSpec`.
        normed_stream: Each of a layer's two norms takes the place of `x` too. That is BERT's post-norm, with the
            norm that ends a layer counted as the next one's first.
        token_types: See `WeightNames`.

    Attributes:
        joined_layers: Those that must be in the same stage as the layer before them.
        long_context: What `for_context` can give beyond `context_length`.
        token_types: How many rows the table of that name has.
        head_rows: In the spec of a group's member, the rows of the LM head that each member has.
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
    unlike_layers: tuple[LayerSpec, ...] = ()
    joined_layers: frozenset[int] = frozenset()
    logit_cap: float | None = None
    long_context: LongContext | None = None
    pools: bool = False
    normed_stream: bool = False
    token_types: int = 0
    head_rows: tuple[range, ...] = ()

    def __post_init__(self) -> None:
        if len(self.unlike_layers) not in (0, self.n_layers):
            raise ModelError(f"A model of {self.n_layers} layers cannot have {len(self.unlike_layers)} described.")

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        usual = self._usual_layer
        local = replace(usual, mixer=self.local_attention or self.attention)
        return self.unlike_layers or tuple(local if i in self.local_layers else usual for i in range(self.n_layers))

    def with_layers(self, layers: Iterable[LayerSpec]) -> "DecoderSpec":
        """Return a copy that has these in place of those of the short form."""
        listed = tuple(layers)
        return self if listed == self.layers else replace(self, unlike_layers=listed)

    def for_context(self, length: int) -> "DecoderSpec":
        """Return the spec for sequences of up to `length`. Its `long_context` serves all positions or none of them.

        To change frequencies when a sequence grows past `context_length` would outdate all that is cached.
        """
        if self.long_context is None or self.unlike_layers or length <= self.context_length:
            return self
        turned = partial(replace, rotary=self.long_context.rotary)
        return replace(
            self,
            context_length=self.long_context.length,
            attention=turned(self.attention),
            local_attention=self.local_attention and turned(self.local_attention),
        )

    def for_pooling(self) -> "DecoderSpec":
        """Return the spec of the same layers with no LM head, which such a checkpoint need not have."""
        names = replace(self.names, head=self.names.embedding, tied_head="")
        return replace(self, pools=True, logit_cap=None, names=names)

    def attention_of(self, layer: int) -> AttentionSpec:
        """Return the mixer of a layer that has attention."""
        if not isinstance(mixer := self.layers[layer].mixer, AttentionSpec):
            raise ModelError(f"Layer {layer} has no attention.")
        return mixer

    def tensors(self, shard: Shard, present: Container[str]) -> list[str]:
        """Return the name of every tensor that `shard` reads, of a checkpoint with the tensors `present`."""
        layers = ((index, self.layers[index]) for index in shard.layers)
        described = {index: (each.names, each.ffn.experts.count if each.ffn.experts else 0) for index, each in layers}
        return self.names.tensors_of(shard, described, present)

    @property
    def features(self) -> frozenset[str]:
        """An engine is given only a model whose features it has declared."""
        used = {
            "embedding_scale": self.embedding_scale != 1,
            "local_layers": self.local_layers,
            "unlike_layers": self.unlike_layers,
            "logit_cap": self.logit_cap,
            "pooling": self.pools,
            "normed_stream": self.normed_stream,
            "token_types": self.token_types,
        }
        own = frozenset(name for name, is_used in used.items() if is_used)
        return own.union(*(layer.features for layer in self.layers))

    @property
    def is_encoder(self) -> bool:
        return self.attention.is_bidirectional

    @property
    def output_size(self) -> int:
        """The width of what the last stage computes for a position."""
        return self.hidden_size if self.pools else self.vocab_size

    @property
    def mlp_in_size(self) -> int:
        """`MlpSpec.in_size`, in the short form, as are the properties below."""
        return self.mlp.in_size

    @property
    def qkv_size(self) -> int:
        return self.attention.qkv_size

    @property
    def layer_parameters(self) -> int:
        return self._usual_layer.parameters

    @property
    def idle_parameters(self) -> int:
        return self._usual_layer.idle_parameters

    @property
    def activation_width(self) -> int:
        return self._usual_layer.activation_width

    @cached_property
    def _usual_layer(self) -> LayerSpec:
        return LayerSpec(hidden_size=self.hidden_size, mixer=self.attention, ffn=self.mlp, names=self.names.of_layer)


@dataclass(frozen=True)
class Family:
    """Makes the spec of every checkpoint whose `config.json` has this `model_type`."""

    model_type: str
    read: Callable[[Config], DecoderSpec]


def fault_in_cuts(starts: Iterable[int], joined_layers: Set[int]) -> str | None:
    """Say why stages cannot begin at these layers, if they cannot."""
    if wrong := joined_layers & set(starts):
        first = next(layer for layer in count(min(wrong), -1) if layer not in joined_layers)
        last = next(layer for layer in count(min(wrong)) if layer + 1 not in joined_layers)
        return f"A stage cannot begin at layer {min(wrong)}, since layers {first} to {last} must be in one stage."
    return None
