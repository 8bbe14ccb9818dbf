"""Tiny random checkpoints in the published layout, made without torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, VOCABULARY = 256, 257, 258
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
LLAMA = {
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


def write_tokenizer(folder):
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


def write_checkpoint(folder, *, seed=0, indexed=False, dtype=np.float32, **overrides):
    """A Llama. If it is `indexed`, each layer has a file of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    config = LLAMA | overrides
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }

    def tensors(prefix, shapes):
        return {
            f"{prefix}.{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(dtype)
            for name, shape in shapes.items()
        }

    files = {"ends": tensors("model", {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)})}
    files |= {f"layer{i}": tensors(f"model.layers.{i}", layer) for i in range(config["num_hidden_layers"])}
    if indexed:
        weight_map = {name: f"{file}.safetensors" for file, content in files.items() for name in content}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    else:
        files = {"model": {name: tensor for content in files.values() for name, tensor in content.items()}}
    for file, content in files.items():
        save_file(content, folder / f"{file}.safetensors")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
