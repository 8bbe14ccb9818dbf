"""What a tiny Llama must say, in float64. It reads the files itself, and shares no code with any engine."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from infercore.contract import Array

_EPSILON, _THETA = 1e-6, 10_000


def reference_logits(folder: Path, tokens: Sequence[int]) -> Array:
    """Return `[len(tokens), V]` for a checkpoint from `write_checkpoint` that is in one file."""
    config = json.loads((folder / "config.json").read_text())
    stored = {name: tensor.astype(np.float64) for name, tensor in load_file(folder / "model.safetensors").items()}
    heads, count = config["num_attention_heads"], len(tokens)
    size = config["hidden_size"] // heads
    turns = np.exp(1j * np.outer(np.arange(count), _THETA ** -np.linspace(0, 1, size // 2, endpoint=False)))

    def norm(name: str, x: Array) -> Array:
        normed: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON) * stored[f"{name}.weight"]
        return normed

    def linear(name: str, x: Array) -> Array:
        product: Array = x @ stored[f"{name}.weight"].T + stored.get(f"{name}.bias", 0)
        return product

    def by_head(x: Array) -> Array:
        split = x.reshape(count, -1, size).swapaxes(0, 1)
        return split.repeat(heads // len(split), axis=0)

    def rotated(x: Array) -> Array:  # each pair of dimensions is one complex number
        pairs: Array = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return pairs

    x = stored["model.embed_tokens.weight"][list(tokens)]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        normed = norm(f"{layer}.input_layernorm", x)
        queries, keys, values = (by_head(linear(f"{layer}.self_attn.{part}_proj", normed)) for part in "qkv")
        weights = np.tril(np.exp((rotated(queries) @ rotated(keys).conj().swapaxes(1, 2)).real / size**0.5))
        attended = weights / weights.sum(-1, keepdims=True) @ values
        x = x + linear(f"{layer}.self_attn.o_proj", attended.swapaxes(0, 1).reshape(count, -1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate = linear(f"{layer}.mlp.gate_proj", normed)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{layer}.mlp.up_proj", normed))
    return linear("model.embed_tokens" if config["tie_word_embeddings"] else "lm_head", norm("model.norm", x))
