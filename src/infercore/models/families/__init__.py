"""The model families that come with the core. A plugin's family may begin from one of their specs."""

from infercore.models.families import (
    bert,
    codegen,
    deepseek_v3,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    ministral3,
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
    Family("bert", bert.read),
    Family("codegen", codegen.read),
    Family("deepseek_v3", deepseek_v3.read),
    Family("gemma3", gemma3.read_text_part),
    Family("gemma3_text", gemma3.read),
    Family("gemma4", lambda config: gemma4.read(text_part(config, is_tied=True))),
    Family("gemma4_text", gemma4.read),
    Family("gemma4_unified", lambda config: gemma4.read_unified(text_part(config, is_tied=True))),
    Family("gemma4_unified_text", gemma4.read_unified),
    Family("glm4_moe_lite", deepseek_v3.read_glm),
    Family("gpt2", gpt2.read),
    Family("gpt_oss", gpt_oss.read),
    Family("llama", llama.read),
    Family("ministral3", ministral3.read),
    Family("mistral", mistral.read),
    Family("mistral3", ministral3.read_text_part),
    Family("mixtral", mixtral.read),
    Family("phi3", phi3.read),
    Family("qwen2", qwen2.read),
    Family("qwen3", qwen3.read),
    Family("qwen3_5", lambda config: qwen3_5.read(text_part(config))),
    Family("qwen3_5_moe", lambda config: qwen3_5.read_moe(text_part(config))),
    Family("qwen3_5_moe_text", qwen3_5.read_moe),
    Family("qwen3_5_text", qwen3_5.read),
    Family("qwen3_moe", qwen3_moe.read),
    Family("roberta", bert.read_roberta),
    Family("smollm3", smollm3.read),
    Family("xlm-roberta", bert.read_roberta),
)
