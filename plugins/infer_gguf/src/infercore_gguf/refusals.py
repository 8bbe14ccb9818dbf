"""Refuses a file that is no model, or that has a setting which would change the numbers and which nothing reads."""

import re
from collections.abc import Collection

from infercore import ModelError
from infercore_gguf.metadata import Metadata, described

_IMAGES = "is only a model's part for images or sound (mmproj). Give the model's own file, which is usually beside it."
_NO_MODELS = {
    "adapter": "is a LoRA adapter. Merge it into its model with llama-export-lora, and give that file.",
    "imatrix": "is an importance matrix (imatrix), which only llama-quantize reads. Give a model's file.",
    "mmproj": _IMAGES,
    "projector": _IMAGES,
    "clip": _IMAGES,
}

# These say nothing about the logits of text. For text, all of M-RoPE's sections have the same position.
_HARMLESS = re.compile(
    r"(vision|audio|mm)\..*|\w+_token_(id|index)|.*mrope_\w+|rope\.dimension_sections|vocab_size|pooling_type"
    r"|spatial_merge_size|tensor_data_layout|rope\.scaling\.(finetuned|original_context_length)"
    r"|use_parallel_residual|attention\.layer_norm_epsilon"  # converters write these where llama.cpp reads neither
)
_NEUTRAL: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention.scale", "attention.max_alibi_bias", "attention.clamp_kqv"), (0,)),
    **dict.fromkeys(("attention.sliding_window", "rope.scaling.yarn_log_multiplier"), (0,)),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count"), (0,)),
    **dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm", "norm_top_k_prob", "ssm.v_head_reordered"), (1,)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "rope.scaling.mscale"), (1,)),
    "expert_gating_func": (1,),  # softmax
}


def require_model(metadata: Metadata, architectures: Collection[str]) -> None:
    for kind in (metadata.get("general.type", str, "model"), metadata.architecture):
        if kind in _NO_MODELS:
            raise ModelError(f"{metadata.file} {_NO_MODELS[kind]}")
    if metadata.get("general.architecture", str) not in architectures:
        raise ModelError(
            f"{metadata.file} has the architecture {metadata.architecture!r}. "
            f"In GGUF, infercore supports: {', '.join(sorted(architectures))}."
        )


def require_all_read(metadata: Metadata) -> None:
    """A key of the architecture that is unknown here is taken to matter, since llama.cpp keeps adding such."""
    prefix = f"{metadata.architecture}."
    for key, value in metadata.unread().items():
        own = key.removeprefix(prefix)
        matters = key.startswith(prefix) and not _HARMLESS.fullmatch(own) and value not in _NEUTRAL.get(own, ())
        if matters or key.startswith("prism.hadamard."):
            raise ModelError(
                f"{metadata.file} sets {key} to {described(value)}, which infercore does not support. "
                "Use a file without it."
            )
