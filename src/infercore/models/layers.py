"""One layer as data: a mixer, a feed-forward network, and the names of their tensors."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from infercore.models.mixers import AttentionSpec, GatedDeltaNetSpec, LatentAttentionSpec
from infercore.models.names import MATRICES, NORMS, OF_EACH_EXPERT, LayerNames

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "swiglu_oai"]


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """MoE: each position goes through the `chosen` likeliest of `count` MLPs.

    1. The experts' scores are the softmax of the router's logits, or each one's sigmoid, as `scoring` says.
    2. Experts are ranked by their scores plus any `choice_bias`. If they are in `groups` of consecutive ones, only
       those in the `chosen_groups` best are ranked. A group is as good as the sum of its best two.
    3. Each chosen expert's result is multiplied by its score, by `scale`, and by any entry of `expert_scales`.
       With `renormalise`, the chosen scores are first scaled to add up to 1. The results are added.
    4. With a `shared_size`, an MLP of that size is added too, times the sigmoid of any `shared_gate`.

    All of them read `mlp_norm(x)`, unless the layer has an `experts_norm`. Then the router reads `router_norm(x)` and
    the experts `experts_norm(x)`. Their sum goes through `experts_post_norm`, and the shared MLP's result through
    `shared_post_norm`, before the two are added.

    A member of a group may have only the experts that are `dealt` to it. It ranks them all, and adds up its own.
    """

    count: int
    chosen: int
    renormalise: bool
    shared_size: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1
    dealt: range | None = None

    @property
    def held(self) -> range:
        return self.dealt or range(self.count)

    @property
    def idle(self) -> int:
        """How many of those held one position leaves unused."""
        return len(self.held) * (self.count - self.chosen) // self.count


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """`down(activation(up(x)))`, or if gated, `down(activation(gate(x)) * up(x))`. With experts, each is such.

    `swiglu_oai` is `down(g * sigmoid(1.702 * g) * (u + 1))`, where `g = min(gate(x), 7)` and `u = clip(up(x), -7, 7)`.
    """

    size: int
    activation: Activation
    gated: bool
    experts: ExpertsSpec | None = None

    @property
    def in_size(self) -> int:
        """The width of the gate and up projections together."""
        return self.size * (1 + self.gated)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """`x += mixer(norm(x))`, and then `x += ffn(norm(x))`. `names` says which norms, gates and biases it has.

    With an `input_size`, it then reads the token again: `e` is its row of the embedding, unscaled, and `t` is this
    layer's part of its row of `layer_embedding`, times `sqrt(input_size / 2)`. With the MLP's activation,
    `x += input_post_norm(input_out(activation(input_gate(x)) * (input_norm(input_projection(e)) + t)))`.

    Last, `x` is multiplied by any `layer_scale`.
    """

    hidden_size: int
    mixer: AttentionSpec | LatentAttentionSpec | GatedDeltaNetSpec
    ffn: MlpSpec
    names: LayerNames
    input_size: int = 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that such a layer can have. For experts, it is that of one."""
        hidden, mixer, ffn = self.hidden_size, self.mixer, self.ffn
        experts, shared = (ffn.experts.count, ffn.experts.shared_size) if ffn.experts else (0, 0)
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(NORMS, (hidden,)),
            "qkv": (mixer.qkv_size, hidden),
            "gate": (mixer.output_size, hidden),
            "attention_out": (hidden, mixer.output_size),
            "router": (experts, hidden),
            "mlp_in": (ffn.in_size, hidden),
            "mlp_out": (hidden, ffn.size),
            "shared_in": (shared * (1 + ffn.gated), hidden),
            "shared_out": (hidden, shared),
            "shared_gate": (1, hidden),
            **dict.fromkeys(("choice_bias", "expert_scales"), (experts,)),
            **dict.fromkeys(("input_projection", "input_gate"), (self.input_size, hidden)),
            "input_norm": (self.input_size,),
            "input_out": (hidden, self.input_size),
            "layer_scale": (1,),
        }
        if isinstance(mixer, AttentionSpec):
            return shapes | dict.fromkeys(("query_norm", "key_norm"), (mixer.head_dim,)) | {"sinks": (mixer.heads,)}
        if isinstance(mixer, LatentAttentionSpec):
            return shapes | {
                "query_norm": (mixer.query_rank,),
                "key_norm": (mixer.kv_rank,),
                "query_up": (mixer.query_size, mixer.query_rank),
                "key_up": (mixer.heads * mixer.kv_rank, mixer.nope_dim),
                "value_up": (mixer.output_size, mixer.kv_rank),
            }
        return shapes | {
            "rates": (2 * mixer.value_heads, hidden),
            "conv": (mixer.qkv_size, 1, mixer.conv_size),
            "decay_log": (mixer.value_heads,),
            "decay_bias": (mixer.value_heads,),
            "state_norm": (mixer.value_dim,),
        }

    @property
    def features(self) -> frozenset[str]:
        """Those of `DecoderSpec.features` that this layer needs."""
        names, experts = self.names, self.ffn.experts
        attention = self.mixer if isinstance(self.mixer, AttentionSpec) else None
        used = {
            "local_layers": attention and attention.window,
            "bidirectional": attention and attention.is_bidirectional,
            "attention_gate": attention and names.gate,
            "attention_sinks": names.sinks,
            "value_norm": attention and attention.value_norm,
            "shared_kv": attention and attention.kv_source is not None,
            "query_scaling": attention and attention.query_scaling,
            "latent_attention": isinstance(self.mixer, LatentAttentionSpec),
            "gated_delta_net": isinstance(self.mixer, GatedDeltaNetSpec),
            "tiled_value_heads": isinstance(self.mixer, GatedDeltaNetSpec) and self.mixer.is_tiled,
            "head_norms": attention and names.query_norm,
            "post_norms": names.attention_post_norm or names.mlp_post_norm,
            "parallel": names.mlp_norm is None,
            "experts": experts,
            "shared_expert": experts and experts.shared_size,
            "ungated_shared_expert": experts and experts.shared_size and not names.shared_gate,
            "sigmoid_router": experts and experts.scoring == "sigmoid",
            "expert_groups": experts and experts.groups > 1,
            "choice_bias": names.choice_bias,
            "expert_scales": experts and (names.expert_scales or experts.scale != 1),
            "expert_biases": experts and any(each.bias for each in (*names.parts("router"), *names.mlp_in)),
            "expert_norms": names.experts_norm,
            "swiglu_oai": self.ffn.activation == "swiglu_oai",
            "layer_inputs": self.input_size,
            "layer_scale": names.layer_scale,
        }
        return frozenset(name for name, is_used in used.items() if is_used)

    @property
    def parameters(self) -> int:
        """How many numbers its matrices hold."""
        shapes, mlps = self.shapes, len(self.ffn.experts.held) if self.ffn.experts else 1
        present = filter(self.names.parts, MATRICES)
        return sum(math.prod(shapes[name]) * (mlps if name in OF_EACH_EXPERT else 1) for name in present)

    @property
    def idle_parameters(self) -> int:
        """How many of those are in the experts that one position does not use."""
        idle = self.ffn.experts.idle if self.ffn.experts else 0
        return idle * self.hidden_size * (self.ffn.in_size + self.ffn.size)

    @property
    def activation_width(self) -> int:
        """How many numbers one position has in its projections, for estimates of memory."""
        ffn, mixer = self.ffn, self.mixer.qkv_size + self.mixer.output_size * bool(self.names.gate)
        if isinstance(self.mixer, LatentAttentionSpec):
            mixer += self.mixer.query_size + self.mixer.heads * self.mixer.key_size
        if ffn.experts is None:
            return mixer + ffn.in_size
        return mixer + ffn.experts.chosen * (ffn.in_size + self.hidden_size) + 2 * ffn.experts.shared_size
