"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and after a few dense layers, experts with a sigmoid router."""

from dataclasses import replace

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import per_layer, with_experts
from infercore.models.layers import ExpertsSpec, LayerSpec
from infercore.models.mixers import LatentAttentionSpec
from infercore.models.names import Stored
from infercore.models.rope import read_rotary, rope_settings, yarn_sharpening
from infercore.models.spec import DecoderSpec

_BOTH = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1}
_DEEPSEEK = _BOTH | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "max_position_embeddings": 4096}
_DEEPSEEK_MOE = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_DEEPSEEK_MOE |= {"n_group": 8, "topk_group": 4}
_GLM = _BOTH | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "max_position_embeddings": 202_752}
_GLM_MOE = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_LAYER = "model.layers.{layer}"
_NORM_EPSILON = 1e-6  # of the two norms inside attention, whatever the config says of the others


def read(config: Config) -> DecoderSpec:
    dense = config.count("first_k_dense_replace", 3, least=0)
    config = config.with_defaults(**_DEEPSEEK, **_DEEPSEEK_MOE, routed_scaling_factor=2.5)
    return _read(config, [layer >= dense for layer in range(config.count("num_hidden_layers"))])


def read_glm(config: Config) -> DecoderSpec:
    count, kinds = config.count("num_hidden_layers"), {"dense": False, "sparse": True}
    config = config.with_defaults(**_GLM, **_GLM_MOE, routed_scaling_factor=1.8, rms_norm_eps=1e-5)
    return _read(config, per_layer(config, "mlp_layer_types", count, kinds, bool))


def _read(config: Config, has_experts: list[bool]) -> DecoderSpec:
    for name, only in {"attention_bias": False, "moe_layer_freq": 1, "scoring_func": "sigmoid"}.items():
        config.require(name, only)
    spec = llama.read(config.with_values(head_dim=config.count("qk_rope_head_dim"), num_key_value_heads=None))
    kinds = [_latent(layer, config) for layer in (spec.layers[0], _sparse(spec, config))]
    return spec.with_layers(kinds[each] for each in has_experts)


def _sparse(spec: DecoderSpec, config: Config) -> LayerSpec:
    size = config.count("moe_intermediate_size")
    experts = ExpertsSpec(
        count=config.count("n_routed_experts"),
        chosen=config.count("num_experts_per_tok"),
        renormalise=config.flag("norm_topk_prob", True),
        shared_size=size * config.count("n_shared_experts"),
        scoring="sigmoid",
        groups=config.count("n_group", 1),
        chosen_groups=config.count("topk_group", 1),
        scale=config.number("routed_scaling_factor"),
    )
    members, rest = divmod(experts.count, experts.groups)
    if rest or members < 2 or not experts.chosen <= members * experts.chosen_groups <= experts.count:
        raise ModelError(
            f"config.json cannot have {experts.chosen} of {experts.count} experts chosen "
            f"from topk_group {experts.chosen_groups} of n_group {experts.groups}."
        )
    layer = with_experts(spec, experts, size, "mlp", ("gate_proj", "up_proj", "down_proj")).layers[0]
    gate, up, down = (Stored(f"{_LAYER}.mlp.shared_experts.{part}_proj") for part in ("gate", "up", "down"))
    bias = Stored(f"{_LAYER}.mlp.gate.e_score_correction_bias", suffix="")
    return replace(layer, names=replace(layer.names, choice_bias=bias, shared_in=(gate, up), shared_out=down))


def _latent(layer: LayerSpec, config: Config) -> LayerSpec:
    rope, rope_dim, nope_dim = rope_settings(config), config.count("qk_rope_head_dim"), config.count("qk_nope_head_dim")
    is_sharpened = rope.get("rope_type") != "default" and rope.get("mscale_all_dim")
    sharpening = yarn_sharpening(rope, rope.number("mscale_all_dim")) if is_sharpened else 1
    mixer = LatentAttentionSpec(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", 0, least=0),
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.count("v_head_dim"),
        scale=(rope_dim + nope_dim) ** -0.5 * sharpening**2,
        rotary=read_rotary(rope, rope_dim),
        epsilon=_NORM_EPSILON,
    )
    block, is_interleaved = f"{_LAYER}.self_attn", config.flag("rope_interleave", True)
    turned = [*range(0, rope_dim, 2), *range(1, rope_dim, 2)] if is_interleaved else range(rope_dim)

    def rope_first(name: str, heads: int, rest: int) -> Stored:
        head = [*(rest + row for row in turned), *range(rest)]
        return Stored(f"{block}.{name}", order=tuple(i * len(head) + row for i in range(heads) for row in head))

    key = rope_first("kv_a_proj_with_mqa", 1, mixer.kv_rank)
    query = rope_first("q_b_proj" if mixer.query_rank else "q_proj", mixer.heads, nope_dim)
    key_up, value_up = _expansions(block, mixer)
    names = replace(
        layer.names, qkv=(query, key), key_norm=Stored(f"{block}.kv_a_layernorm"), key_up=key_up, value_up=value_up
    )
    if mixer.query_rank:
        low_rank, norm = Stored(f"{block}.q_a_proj"), Stored(f"{block}.q_a_layernorm")
        names = replace(names, qkv=(low_rank, key), query_norm=norm, query_up=query)
    return replace(layer, mixer=mixer, names=names)


def _expansions(block: str, mixer: LatentAttentionSpec) -> tuple[Stored, Stored]:
    """`kv_b_proj` has each head's rows for its key, and then for its value. mlx-lm stores the two apart."""
    size = mixer.nope_dim + mixer.value_dim
    both, rows = Stored(f"{block}.kv_b_proj", rows=mixer.heads * size), range(mixer.heads * size)
    keys, values = (tuple(row for row in rows if (row % size < mixer.nope_dim) == is_key) for is_key in (True, False))
    keys_apart, values_apart = (Stored(f"{block}.{name}", by_head=True) for name in ("embed_q", "unembed_out"))
    return (
        replace(both, order=keys, transposed_heads=mixer.heads, alternatives=(keys_apart,)),
        replace(both, order=values, alternatives=(values_apart,)),
    )
