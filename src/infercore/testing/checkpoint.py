"""Tiny random checkpoints in the published layout, made with no framework and no network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from infercore.contract import Array

BOS, EOS, VOCABULARY = 256, 257, 258
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "eos_token_id": EOS,
}
HYBRID: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
WINDOWED: dict[str, Any] = {
    "model_type": "mistral",
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def write_tokenizer(folder: Path) -> None:
    """One token a byte, and a BOS that both the tokenizer and the chat template write."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(
    folder: Path, *, seed: int = 0, indexed: bool = False, dtype: Any = np.float32, **overrides: Any
) -> Path:
    """A Llama, with weights so large that a missing gain or bias shows. If it is `indexed`, each layer has a file."""
    folder.mkdir(parents=True, exist_ok=True)
    config = LLAMA | overrides
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    table, kv = (config["vocab_size"], hidden), hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q_proj": (hidden, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, hidden)}
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        **{f"self_attn.{name}.weight": shape for name, shape in attention.items()},
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        **{f"self_attn.{name}.bias": shape[:1] for name, shape in attention.items() if config.get("attention_bias")},
    }
    ends: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    ends |= {} if config["tie_word_embeddings"] else {"lm_head.weight": table}

    def tensors(prefix: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
        return {prefix + name: random.normal("norm" in name, 0.2, size).astype(dtype) for name, size in shapes.items()}

    files = {"ends": tensors("", ends)}
    files |= {f"layer{i}": tensors(f"model.layers.{i}.", layer) for i in range(config["num_hidden_layers"])}
    if indexed:
        weight_map = {name: f"{file}.safetensors" for file, content in files.items() for name in content}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    else:
        files = {"model": {name: tensor for content in files.values() for name, tensor in content.items()}}
    for file, content in files.items():
        save_file(content, folder / f"{file}.safetensors")
    return folder


def write_hybrid(folder: Path) -> Path:
    """A Qwen3.5 whose even layers are Gated DeltaNet. Its state decays so slowly that a wrong one shows."""
    tensors = load_file(write_checkpoint(folder, **HYBRID) / "model.safetensors")
    random, hidden = np.random.default_rng(1), LLAMA["hidden_size"]
    attention = {"q_proj.weight": (2 * hidden, hidden), "q_norm.weight": (16,), "k_norm.weight": (16,)}
    rows = {"in_proj_qkv": 2 * hidden, "in_proj_z": hidden, "in_proj_a": 4, "in_proj_b": 4, "out_proj": hidden}
    linear: dict[str, tuple[int, ...]] = {f"{name}.weight": (count, hidden) for name, count in rows.items()}
    linear |= {"conv1d.weight": (2 * hidden, 1, 4), "norm.weight": (16,), "dt_bias": (4,), "A_log": (4,)}
    means = {"norm.weight": 1, "A_log": -4}
    for layer in range(LLAMA["num_hidden_layers"]):
        block, shapes = ("self_attn", attention) if layer % 2 else ("linear_attn", linear)
        for name, shape in shapes.items():
            values = random.normal(means.get(name, 0), 0.2, shape)
            tensors[f"model.layers.{layer}.{block}.{name}"] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder
