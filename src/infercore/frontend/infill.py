"""Prompts for models that can write the middle of a text."""

from dataclasses import dataclass

from infercore.contract import Tokenizer
from infercore.frontend.pieces import token_of

_LAYOUTS = (
    ("<|fim_prefix|>", "{prefix}", "<|fim_suffix|>", "{suffix}", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "{prefix}", "<fim_suffix>", "{suffix}", "<fim_middle>"),  # StarCoder
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "{prefix}",
        "<\uff5cfim\u2581hole\uff5c>",
        "{suffix}",
        "<\uff5cfim\u2581end\uff5c>",
    ),
    ("\u2581<PRE>", " {prefix}", "\u2581<SUF>", "{suffix}", "\u2581<MID>"),  # Code Llama
    ("[SUFFIX]", "{suffix}", "[PREFIX]", "{prefix}"),  # Codestral
)
# A chat model's own end token is not what it was taught to end a middle with.
_ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "\u2581<EOT>")


@dataclass(frozen=True)
class Infill:
    """`layout` is a format string, and each of `end_ids` ends a middle."""

    layout: str
    end_ids: frozenset[int]


async def find_infill(tokenizer: Tokenizer) -> Infill | None:
    for parts in _LAYOUTS:
        markers = [await token_of(tokenizer, part) for part in parts if "{" not in part]
        if None not in markers:
            markers += [await token_of(tokenizer, ending) for ending in _ENDINGS]
            return Infill("".join(parts), frozenset(token for token in markers if token is not None))
    return None
