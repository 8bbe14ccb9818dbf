"""Mixtral: a Mistral whose MLPs are experts."""

from infercore.models.config import Config
from infercore.models.families import mistral
from infercore.models.families.variations import with_experts
from infercore.models.layers import ExpertsSpec
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    spec = mistral.read(config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None))
    count = config.count("num_local_experts", config.get("num_experts", 8))
    experts = ExpertsSpec(count=count, chosen=config.count("num_experts_per_tok", 2), renormalise=True)
    return with_experts(spec, experts, spec.mlp.size, "block_sparse_moe", ("w1", "w3", "w2"))
