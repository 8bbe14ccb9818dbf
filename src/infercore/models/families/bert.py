"""BERT, RoBERTa and XLM-RoBERTa: encoders, for embeddings and reranking."""

from dataclasses import replace

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families.activations import ACTIVATIONS
from infercore.models.layers import MlpSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import Stored, WeightNames
from infercore.models.spec import DecoderSpec, NormSpec


def read(config: Config) -> DecoderSpec:
    return _encoder(config, "bert.", first_position=0)


def read_roberta(config: Config) -> DecoderSpec:
    """Its positions are numbered from after the padding token's id."""
    return _encoder(config, "roberta.", first_position=config.count("pad_token_id", 1, least=0) + 1)


def _encoder(config: Config, prefix: str, first_position: int) -> DecoderSpec:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    hidden_size, heads, n_layers = map(config.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    if hidden_size % heads:
        raise ModelError(f"config.json has a hidden size of {hidden_size}, which {heads} heads cannot share.")
    head_dim, positions = hidden_size // heads, config.count("max_position_embeddings", 512, least=first_position + 2)
    tables, layer = f"{prefix}embeddings", prefix + "encoder.layer.{layer}"
    # The norm before each layer, and last the one after them all.
    norms = [_norm(tables), *(_norm(f"{layer.format(layer=index)}.output") for index in range(n_layers))]
    embedding = Stored(f"{tables}.word_embeddings")
    used = tuple(range(first_position, positions)) if first_position else None
    spec = DecoderSpec(
        n_layers=n_layers,
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size"),
        context_length=positions - first_position,
        norm=NormSpec("layer", config.number("layer_norm_eps", 1e-12)),
        attention=AttentionSpec(
            heads=heads, kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5, is_bidirectional=True
        ),
        mlp=MlpSpec(
            size=config.count("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
            gated=False,
        ),
        names=WeightNames(
            embedding=embedding,
            positions=Stored(f"{tables}.position_embeddings", order=used, rows=positions),
            token_types=Stored(f"{tables}.token_type_embeddings"),
            attention_norm=norms[0],
            qkv=tuple(Stored(f"{layer}.attention.self.{part}", bias=True) for part in ("query", "key", "value")),
            attention_out=Stored(f"{layer}.attention.output.dense", bias=True),
            mlp_norm=_norm(f"{layer}.attention.output"),
            mlp_in=(Stored(f"{layer}.intermediate.dense", bias=True),),
            mlp_out=Stored(f"{layer}.output.dense", bias=True),
            final_norm=norms[-1],
            head=embedding,
            optional_prefix=prefix,
        ),
        pools=True,
        normed_stream=True,
        token_types=config.count("type_vocab_size", 2),
    )
    pairs = zip(spec.layers, norms, strict=False)
    return spec.with_layers(replace(each, names=replace(each.names, attention_norm=norm)) for each, norm in pairs)


def _norm(module: str) -> Stored:
    """Checkpoints that came from TensorFlow have the other spelling."""
    usual = Stored(f"{module}.LayerNorm", bias=True)
    return replace(usual, alternatives=(replace(usual, suffix=".gamma", bias_suffix=".beta"),))
