"""The model families that come with the core. A plugin's family may begin from one of their specs."""

from infercore.models.families import (
    codegen,
    gemma3,
    gpt2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from infercore.models.families.llama import read as read_llama
from infercore.models.families.variations import text_part
from infercore.models.spec import Family

__all__ = ["read_llama"]

BUILT_IN = (
    Family("codegen", codegen.read),
    Family("gemma3", gemma3.read_text_part),
    Family("gemma3_text", gemma3.read),
    Family("gpt2", gpt2.read),
    Family("llama", llama.read),
    Family("mistral", mistral.read),
    Family("mixtral", mixtral.read),
    Family("phi3", phi3.read),
    Family("qwen2", qwen2.read),
    Family("qwen3", qwen3.read),
    Family("qwen3_5", lambda config: qwen3_5.read(text_part(config))),
    Family("qwen3_5_moe", lambda config: qwen3_5.read_moe(text_part(config))),
    Family("qwen3_5_moe_text", qwen3_5.read_moe),
    Family("qwen3_5_text", qwen3_5.read),
    Family("qwen3_moe", qwen3_moe.read),
    Family("smollm3", smollm3.read),
)
