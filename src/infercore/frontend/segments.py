"""Encodes what is to be embedded or reranked: one text or a pair, cut as the `tokenizers` library would cut it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import tokenizers

from infercore.tokenization.huggingface import HuggingFaceTokenizer

_CHARACTERS_A_TOKEN, _TOKENS_A_CUT = 8, 16  # more than most text has, and the most that a cut is taken to change


@dataclass(frozen=True)
class Segments:
    """`length` counts the tokens before any cut to the context, as far as the text was read. See `Row` for `second`."""

    tokens: list[int]
    length: int
    second: int | None = None


def encode_segments(
    tokenizer: HuggingFaceTokenizer, inputs: Sequence[tuple[str, ...]], most: int, most_of_last: int
) -> list[Segments]:
    """Cut each input's last text to `most_of_last` tokens, and then the whole to `most`. It blocks."""
    beginnings = {text: _beginning(tokenizer, text, most) for text in {text for each in inputs for text in each}}
    texts = [(beginnings[each[0]], beginnings[each[1]]) if each[1:] else beginnings[each[0]] for each in inputs]
    encodings = zip(tokenizer.encode_each(texts), inputs, strict=True)
    return [_cut(encoding, len(each), most, most_of_last) for encoding, each in encodings]


def _beginning(tokenizer: HuggingFaceTokenizer, text: str, tokens: int) -> str:
    """Return enough of a text for more than so many tokens, so that a long one costs no more than those."""
    size = tokens * _CHARACTERS_A_TOKEN
    while size < len(text) and len(tokenizer.encode_each([text[:size]])[0]) < tokens + _TOKENS_A_CUT:
        size *= 4
    return text[:size]


def _cut(encoding: tokenizers.Encoding, texts: int, most: int, most_of_last: int) -> Segments:
    tokens, types, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
    special, sizes = owners.count(None), [owners.count(index) for index in range(texts)]
    sizes[-1] = min(sizes[-1], most_of_last)
    if (length := special + sum(sizes)) > most:
        sizes = _longest_first(sizes, max(most - special, 0))
    if special + sum(sizes) < len(tokens):
        ends = [owners.index(index) + size if size else 0 for index, size in enumerate(sizes)]
        kept = [owner is None or place < ends[owner] for place, owner in enumerate(owners)]
        tokens, types = list(compress(tokens, kept)), list(compress(types, kept))
    return Segments(tokens, length, types.index(1) if 1 in types else None)


def _longest_first(sizes: list[int], room: int) -> list[int]:
    if len(sizes) == 1:
        return [room]
    shorter = min(*sizes, room // 2)
    return [room - shorter, shorter] if sizes[0] > sizes[1] else [shorter, room - shorter]
