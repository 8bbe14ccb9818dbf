"""Builds the tokenizer that a file's metadata describes: byte-level BPE, or SentencePiece's."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from infercore import ModelError
from infercore_gguf.merges import SPACE, listed_merges, scored_merges
from infercore_gguf.metadata import Metadata
from infercore_gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from infercore_gguf.tokens import ADVICE, CONTROL, UNKNOWN, USER_DEFINED, Tokens, listed_texts, read_tokens, role_id

_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
# Some of Ollama's files name no pre-tokenizer. It tells theirs by the architecture, or by Llama 3's own tokens.
_PRE_OF_ARCHITECTURE = {"glm4moelite": "glm4", "gptoss": "gpt-4o", "mistral3": "tekken"}
_LLAMA3_TOKENS = {128006: "<|start_header_id|>", 128009: "<|eot_id|>"}
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Return a new one. A kind that is not known is refused, since a wrong one would only make the answers worse."""
    model = metadata.raw(_MODEL)
    if model == "gpt2":
        return _byte_level(metadata, _pre_tokenizer(metadata))
    if model in ("llama", "gemma4"):
        return _sentencepiece(metadata, is_gemma4="gemma4" in (model, metadata.raw(_PRE)))
    found = f"no {_MODEL}" if model is None else f"the tokenizer model {str(model)[:60]!r}"
    raise ModelError(f"{metadata.file} has {found}, and infercore reads gpt2, llama and gemma4. {ADVICE}")


def _pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.raw(_PRE)
    if name in (None, "", "default"):
        texts = listed_texts(metadata)
        is_llama3 = all(texts[token : token + 1] == [text] for token, text in _LLAMA3_TOKENS.items())
        name = "llama-bpe" if is_llama3 else _PRE_OF_ARCHITECTURE.get(metadata.architecture, name)
    if isinstance(name, str) and name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    found = f"no {_PRE}" if name is None else f"the pre-tokenizer {str(name)[:60]!r}"
    raise ModelError(f"{metadata.file} has {found}, so infercore cannot tell how it cuts text into words. {ADVICE}")


def _byte_level(metadata: Metadata, kind: PreTokenizer) -> Tokenizer:
    tokens = read_tokens(metadata)
    tokenizer = _bpe(metadata, tokens, listed_merges(metadata, tokens), ignore_merges=kind.ignore_merges)
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, kind.nfc):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = kind.build(), decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(text, special=is_special, normalized=False) for text, is_special in _added(tokens)]
    )
    _frame(tokenizer, metadata, tokens, add_bos=metadata.get("tokenizer.ggml.add_bos_token", bool, kind.add_bos))
    return tokenizer


def _sentencepiece(metadata: Metadata, *, is_gemma4: bool) -> Tokenizer:
    """Any space prefix goes before the text alone. llama.cpp also puts one after each special token."""
    tokens = read_tokens(metadata)
    merges = (listed_merges if is_gemma4 else scored_merges)(metadata, tokens)
    unknown = None if (token := role_id(metadata, "unknown")) is None else tokens.texts[token]
    options = {} if unknown is None else {"unk_token": unknown, "fuse_unk": True}
    tokenizer = _bpe(metadata, tokens, merges, byte_fallback=True, **options)
    has_prefix = metadata.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma4)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if has_prefix else steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if has_prefix else "never", split=False)
    if has_prefix:
        # Metaspace adds none before a space. This sees the whole text only because added tokens are `normalized`.
        tokenizer.normalizer = normalizers.Replace(Regex(r"\A "), "  ")
    is_phi3 = metadata.architecture == "phi3" or "<|placeholder1|>" in tokens.ids
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=is_special,
                normalized=has_prefix and not text.startswith(" "),
                rstrip=is_phi3 and text not in _PHI3_UNSTRIPPED,
            )
            for text, is_special in _added(tokens)
        ]
    )
    # Gemma 4 needs its BOS, though its first files say otherwise.
    _frame(tokenizer, metadata, tokens, add_bos=is_gemma4 or metadata.get("tokenizer.ggml.add_bos_token", bool, True))
    return tokenizer


def _bpe(metadata: Metadata, tokens: Tokens, merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(tokens.ids, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(
            f"The merges of {metadata.file} do not fit its tokens: {str(error)[:120]!r}. {ADVICE}"
        ) from None


def _added(tokens: Tokens) -> list[tuple[str, bool]]:
    """Return those that are found in a text before it is cut into words, each with whether decoding leaves it out."""
    pairs = zip(tokens.texts, tokens.types, strict=True)
    return [(text, kind != USER_DEFINED) for text, kind in pairs if kind in (UNKNOWN, CONTROL, USER_DEFINED)]


def _frame(tokenizer: Tokenizer, metadata: Metadata, tokens: Tokens, *, add_bos: bool) -> None:
    """Have a plain prompt begin with BOS and end with EOS, so far as the file asks for them and has them."""
    wanted = {"bos": add_bos, "eos": metadata.get("tokenizer.ggml.add_eos_token", bool, False)}
    ids = {role: token for role in wanted if wanted[role] and (token := role_id(metadata, role)) is not None}
    if ids:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part == "$A" or part in ids],
            special_tokens=[{"id": role, "ids": [at], "tokens": [tokens.texts[at]]} for role, at in ids.items()],
        )
