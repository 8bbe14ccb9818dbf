"""Reads a folder's tokenizer, in any of the forms in which one is published."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from infercore.contract import ConfigError, ModelError
from infercore.models.source import (
    MERGES,
    PROCESSOR_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
    VOCABULARY,
    read_json,
    refuse_lfs_pointer,
)
from infercore.tokenization.huggingface import HuggingFaceTokenizer

logger = logging.getLogger(__name__)

_MAX_TEMPLATE_BYTES = 2**20
_END_OF_TEXT = "<|endoftext|>"
_LIKE_GPT2 = ("GPT2", "CodeGen")
# How Qwen cuts text into words, which is part of its tokenizers' definition. They differ in what counts as a letter.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}"
    r"| ?[^\sLETTER\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}
# The same for Mistral's Tekken, and Llama 3's, which some conversions of Tekken have in its place.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_START = "(?i:'s|'t|"
_TEKKEN_TOKENS = {3: "[INST]", 4: "[/INST]", 1000: "\u0100"}  # the bytes follow 1,000 special tokens


def read_tokenizer(
    folder: Path, end_ids: Iterable[int], embeddings: int, template: str | None = None
) -> HuggingFaceTokenizer:
    """A `template` takes the place of the folder's own."""
    stated = {name: value for name, value in read_json(folder / TOKENIZER_CONFIG).items() if value is not None}
    config = read_json(folder / "special_tokens_map.json") | stated
    if (folder / TOKENIZER).is_file():
        try:
            tokenizer = tokenizers.Tokenizer.from_str((folder / TOKENIZER).read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            refuse_lfs_pointer(folder / TOKENIZER)
            raise ModelError(f"Cannot read {folder / TOKENIZER}: {error}. Fetch the file again.") from None
        _settle_leading_space(tokenizer, config)
        _mend_tekken(tokenizer, config)
    elif (folder / VOCABULARY).is_file() and (folder / MERGES).is_file():
        config = {"eos_token": _END_OF_TEXT} | config
        tokenizer = _from_merges(folder, config)
    else:
        raise ModelError(
            f"{folder} has no {TOKENIZER}, nor {VOCABULARY} with {MERGES}. infercore does not read a tokenizer.model "
            f"or a tekken.json, but AutoTokenizer's save_pretrained writes a {TOKENIZER} from one. Give --tokenizer a "
            "Hugging Face id or a folder that has it, or 'bytes'."
        )
    return HuggingFaceTokenizer(
        tokenizer, config, {"default": template} if template else _templates(folder, config), end_ids, embeddings
    )


def with_settings(
    tokenizer: tokenizers.Tokenizer,
    config: Mapping[str, Any],
    end_ids: Iterable[int],
    embeddings: int,
    template: str | None,
) -> HuggingFaceTokenizer:
    """The same for one that has no folder. `config` is what `tokenizer_config.json` would hold."""
    return HuggingFaceTokenizer(tokenizer, config, _named(template or config.get("chat_template")), end_ids, embeddings)


def read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEMPLATE_BYTES + 1)
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the chat template {path}: {error}.") from None
    if len(data) > _MAX_TEMPLATE_BYTES or not text.strip():
        raise ConfigError(f"The chat template {path} must be a Jinja file that is not empty, of at most 1 MiB.")
    return text


def _settle_leading_space(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Llama 2's file puts a space after every special token. `transformers` does so only with `legacy`."""
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and not config.get("legacy")
    if is_llama and tokenizer.normalizer is not None and tokenizer.normalizer.normalize_str("a") == "\u2581a":
        scheme = "never" if config.get("add_prefix_space") is False else "first"
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _mend_tekken(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Cut words as the model saw them in training, as `transformers` does with `fix_mistral_regex`."""
    is_tekken = all(tokenizer.id_to_token(token) == text for token, text in _TEKKEN_TOKENS.items())
    if is_tekken and tokenizer.pre_tokenizer is not None and config.get("fix_mistral_regex") is not False:
        match json.loads(tokenizer.pre_tokenizer.__getstate__()):
            case {"pretokenizers": [{"pattern": {"Regex": str(words)}}, *_]} if words.startswith(_LLAMA3_START):
                tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(_TEKKEN_WORDS), "isolated")


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By their names. Files take the place of all that `tokenizer_config.json` has, and a processor's comes last."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    try:
        if found := {name: read_template(path) for name, path in files.items() if path.is_file()}:
            return found
        listed = config.get("chat_template") or read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    except (ConfigError, ModelError) as error:
        logger.warning("%s Only plain prompts work without --chat-template.", error)
        return {}
    return _named(listed)


def _named(listed: object) -> dict[str, str]:
    if isinstance(listed, list):
        listed = {entry.get("name"): entry.get("template") for entry in listed if isinstance(entry, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _from_merges(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """These two files do not say how text is cut into words, so that comes from the tokenizer's class."""
    family = str(read_json(folder / "config.json").get("model_type"))
    usual = "Qwen2" if family.startswith("qwen") else "GPT2"
    kind = str(config.get("tokenizer_class", usual)).removesuffix("Fast").removesuffix("Tokenizer")
    if kind == "Qwen2" and family.startswith("qwen3_5"):  # it is published under the older class's name
        kind = "Qwen3_5"
    if kind not in (*_LIKE_GPT2, *_QWEN_LETTERS) or config.get("add_bos_token"):
        what = "add_bos_token" if config.get("add_bos_token") else f"tokenizer_class {config.get('tokenizer_class')!r}"
        raise ModelError(f"{folder} has {what}, for which infercore needs a {TOKENIZER}.")
    refuse_lfs_pointer(folder / MERGES)
    try:
        lines = (folder / MERGES).read_text("utf-8-sig").split("\n")
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        added = read_json(folder / "added_tokens.json")
        described = {int(index): fields for index, fields in config.get("added_tokens_decoder", {}).items()}
        described = {index: {"content": text} for text, index in added.items()} | described
        vocabulary = read_json(folder / VOCABULARY) | {fields["content"]: index for index, fields in described.items()}
        tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
        tokenizer.add_tokens([tokenizers.AddedToken(**fields) for _, fields in sorted(described.items())])
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot read {VOCABULARY} and {MERGES} in {folder}: {error}. Fetch them again.") from None
    named = [value for name, value in config.items() if name.endswith("_token")]
    named += further if isinstance(further := config.get("additional_special_tokens"), list) else []
    texts = (value.get("content") if isinstance(value, dict) else value for value in named)
    tokenizer.add_special_tokens([text for text in texts if isinstance(text, str) and text in vocabulary])
    bytes_of = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=kind in _LIKE_GPT2)
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_of, decoders.ByteLevel()
    if kind in _QWEN_LETTERS:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS.replace("LETTER", _QWEN_LETTERS[kind])), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytes_of])
    return tokenizer
