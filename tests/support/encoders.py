"""Tiny random models that embed and rerank, with the files that sentence-transformers saves."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import BOS, EOS, VOCABULARY, edit_json, write_tokenizer

ENCODERS = ("bert", "roberta", "xlm-roberta")
WIDTH, MOST_TOKENS = 64, 48
PAD = 1
TEXTS = ["a", "Hello there.", "Ünï, 中文 and 😀", " ", "One more, of forty-six letters and some signs!"]


def write_encoder(folder, model_type="bert", *, reranks=False, seed=0, layers=2, width=WIDTH, **modules):
    """One token a byte, between two special ones. `modules` are the arguments of `write_modules`."""
    folder.mkdir(parents=True, exist_ok=True)
    is_bert = model_type == "bert"
    types, positions, prefix = (2, 80, "bert.") if is_bert else (1, 82, "roberta.")
    name = model_type.title().replace("Xlm-", "XLM") + ("ForSequenceClassification" if reranks else "Model")
    sizes = {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": layers, "num_attention_heads": 4}
    tables = {"vocab_size": VOCABULARY, "max_position_embeddings": positions, "type_vocab_size": types}
    edit_json(folder / "config.json", model_type=model_type, architectures=[name], pad_token_id=PAD, **sizes, **tables)
    write_tokenizer(folder)
    _frame(folder, types)

    rows = {"word": VOCABULARY, "position": positions, "token_type": types}
    shapes = {f"embeddings.{kind}_embeddings": (count, width) for kind, count in rows.items()}
    shapes["embeddings.LayerNorm"] = (width,)
    layer = {f"attention.{part}": (width, width) for part in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (96, width), "output.dense": (width, 96)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    shapes |= {f"encoder.layer.{index}.{part}": shape for index in range(layers) for part, shape in layer.items()}
    if reranks:
        dense, score = ("bert.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        shapes = {prefix + part: shape for part, shape in shapes.items()} | {dense: (width, width), score: (1, width)}
        edit_json(folder / "config.json", id2label={"0": "LABEL_0"})
    else:
        write_modules(folder, width=width, **modules)
    save_file(_tensors(shapes, seed), folder / "model.safetensors")
    return folder


def write_modules(folder, mode="mean_tokens", *, width=WIDTH, dense=0, normalizes=True, pools_prompt=True, **shared):
    """`dense` is the width of such a module, if there is one. `shared` has the prompts."""
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalizes]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=MOST_TOKENS)
    edit_json(folder / "config_sentence_transformers.json", **shared)
    (folder / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=width, include_prompt=pools_prompt, **flags)
    if dense:
        (folder / "2_Dense").mkdir()
        settings = {"in_features": width, "out_features": dense, "bias": True}
        edit_json(folder / "2_Dense/config.json", activation_function="torch.nn.modules.activation.Tanh", **settings)
        save_file(_tensors({"linear": (dense, width)}, 1), folder / "2_Dense/model.safetensors")


def _frame(folder, types):
    tokenizer, second = Tokenizer.from_file(str(folder / "tokenizer.json")), types - 1
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair=f"<s> $A </s> $B:{second} </s>:{second}",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": MOST_TOKENS}))


def _tensors(shapes, seed):
    random = np.random.default_rng(seed)
    tensors = {f"{name}.weight": random.normal("Norm" in name, 0.2, shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": random.normal(0, 0.2, shape[0]) for name, shape in shapes.items() if "_emb" not in name}
    return {name: values.astype(np.float32) for name, values in tensors.items()}
