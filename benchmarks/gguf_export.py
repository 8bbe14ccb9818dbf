"""Writes a SmolLM2 checkpoint as a float16 GGUF file, so that llama.cpp is timed on the same weights."""

import json
from pathlib import Path

import gguf
import numpy as np

from infercore.contract import Array
from infercore.models import Checkpoint


def export(checkpoint: Checkpoint, target: Path) -> None:
    spec, attention = checkpoint.spec, checkpoint.spec.attention
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.context_length)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(spec.n_layers)
    writer.add_feed_forward_length(spec.mlp.size)
    writer.add_layer_norm_rms_eps(spec.norm.epsilon)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_rope_dimension_count(attention.head_dim)
    writer.add_rope_freq_base(json.loads((checkpoint.folder / "config.json").read_bytes())["rope_theta"])
    _add_vocabulary(writer, checkpoint.folder)
    for name, tensor in _tensors(checkpoint).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float16 if tensor.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()  # type: ignore[no-untyped-call, unused-ignore]


def _tensors(checkpoint: Checkpoint) -> dict[str, Array]:
    spec, attention, weights = checkpoint.spec, checkpoint.spec.attention, checkpoint.weights
    # llama.cpp rotates neighbouring dimensions, where the checkpoint pairs each with the one half a head away.
    neighbours = np.arange(attention.head_dim).reshape(2, -1).T.ravel()

    def paired(matrix: Array) -> Array:
        return matrix.reshape(-1, attention.head_dim, spec.hidden_size)[:, neighbours].reshape(matrix.shape)

    # With no head of its own, llama.cpp ties it to the embedding, as SmolLM2 does.
    tensors = {"token_embd": weights.embedding(), "output_norm": weights.head()["final_norm"].weight}
    for index in range(spec.n_layers):
        layer = {name: affine.weight for name, affine in weights.layer(index).items()}
        query, key, value = np.split(layer["qkv"], [attention.query_size, attention.query_size + attention.kv_size])
        gate, up = np.split(layer["mlp_in"], 2)
        block = {
            "attn_norm": layer["attention_norm"],
            "attn_q": paired(query),
            "attn_k": paired(key),
            "attn_v": value,
            "attn_output": layer["attention_out"],
            "ffn_norm": layer["mlp_norm"],
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_down": layer["mlp_out"],
        }
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    return tensors


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    description = json.loads((folder / "tokenizer.json").read_bytes())
    pieces = {index: piece for piece, index in description["model"]["vocab"].items()}
    kinds = {token["id"]: gguf.TokenType.CONTROL for token in description["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([pieces[index] for index in range(len(pieces))])
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(len(pieces))])
    gguf.SpecialVocab(folder, load_merges=False).add_to_gguf(writer, quiet=True)
    merges = description["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
