"""Reads FauxPilot's input tensors, as one order for each row of the batch."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from infercore import RequestError, SamplerSettings, Tokenizer
from infercore.contract import Array

Words: TypeAlias = tuple[tuple[int, ...], ...]

_MAX_WORD_TOKENS, _MAX_BEAMS = 1024, 16
# The proxy's tokenizer is CodeGen's: GPT-2's, and then ids for these runs of white space.
_GPT2_SIZE = 50_257
_RUNS = (*(" " * count for count in range(31, 1, -1)), *("\t" * count for count in range(9, 1, -1)))


@dataclass(frozen=True, kw_only=True)
class Order:
    """`sent` is the prompt in the caller's ids. All else is in the model's."""

    sent: tuple[int, ...]
    prompt: tuple[int, ...]
    max_tokens: int
    settings: SamplerSettings
    repetition_penalty: float
    end_ids: frozenset[int]
    stop_words: Words
    bad_words: Words
    beam_width: int
    length_penalty: float
    diversity_rate: float

    def allowed(self, text: Sequence[int]) -> Array:
        """Return whether each token may follow the text."""
        allowed = np.ones(self.settings.vocab_size or 0, bool)
        allowed[[word[-1] for word in self.bad_words if 0 <= word[-1] < len(allowed) and _ends(text, word[:-1])]] = 0
        if not allowed.any():
            raise RequestError("bad_words_list bans every token.")
        return allowed

    def stops_after(self, answer: Sequence[int]) -> bool:
        return any(_ends(answer, word) for word in self.stop_words)


@dataclass(frozen=True)
class Terms:
    """What the model can take. `spellings` has its ids for each of the proxy's that it lacks."""

    tokenizer: Tokenizer
    context: int
    spellings: Mapping[int, list[int]]

    @classmethod
    async def of(cls, tokenizer: Tokenizer, context: int) -> "Terms":
        runs = enumerate(_RUNS if tokenizer.vocab_size == _GPT2_SIZE else (), _GPT2_SIZE)
        return cls(tokenizer, context, {i: await tokenizer.encode(run, add_special_tokens=False) for i, run in runs})

    def spelt(self, ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(token for given in ids for token in self.spellings.get(given, [given]))


def read_orders(inputs: Mapping[str, Array], terms: Terms) -> list[Order]:
    """Raise a RequestError that names the tensor at fault, before any work is done."""
    rows = range(len(inputs["input_ids"]))
    orders = [_read({name: tensor[row] for name, tensor in inputs.items()}, terms) for row in rows]
    if len({order.beam_width for order in orders}) > 1:
        raise RequestError("beam_width must be the same for each prompt.")
    return orders


def _read(row: Mapping[str, Array], terms: Terms) -> Order:
    tokenizer, context = terms.tokenizer, terms.context

    def number(name: str, default: Any, low: float, high: float = math.inf) -> Any:
        if name not in row:
            return default
        if row[name].size != 1 or not (low <= (value := row[name].item()) <= high and math.isfinite(value)):
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise RequestError(f"{name} must be one number {bounds} for each prompt, not {row[name].tolist()!r:.40}.")
        return value

    beams = number("beam_width", 1, 0, _MAX_BEAMS) or 1
    sent = tuple(row["input_ids"][: number("input_lengths", None, 1, len(row["input_ids"]))].tolist())
    prompt = terms.spelt(sent)
    if not 0 <= min(prompt) <= max(prompt) < tokenizer.vocab_size:
        raise RequestError(f"input_ids must be from 0 to {tokenizer.vocab_size - 1}.")
    if len(prompt) + (max_tokens := number("request_output_len", None, 0)) > context:
        raise RequestError(
            f"The prompt has {len(prompt)} tokens and asks for {max_tokens}, but the context is {context}."
        )
    top_k, top_p = number("runtime_top_k", None, 0), number("runtime_top_p", None, 0, 1)
    is_greedy = top_k == 1 or (not top_k and top_p == 0)  # as in FasterTransformer
    temperature = number("temperature", float(bool(top_k or top_p)), 0, 100)
    settings = SamplerSettings(
        temperature=0 if is_greedy else temperature,
        top_k=top_k or 0,
        top_p=top_p or 1,
        seed=number("random_seed", secrets.randbits(64), -math.inf) % 2**64,
        prompt_length=len(prompt),
        vocab_size=tokenizer.vocab_size,
    )
    return Order(
        sent=sent,
        prompt=prompt,
        max_tokens=max_tokens,
        settings=settings,
        repetition_penalty=number("repetition_penalty", 1, 0) or 1,  # the proxy sends OpenAI's frequency_penalty
        end_ids=frozenset([row["end_id"].item()]) if "end_id" in row else tokenizer.eos_token_ids,
        stop_words=tuple(map(terms.spelt, _words("stop_words_list", row))),
        bad_words=tuple(map(terms.spelt, _words("bad_words_list", row))),
        beam_width=beams,
        length_penalty=number("len_penalty", 0, -10, 10) if beams > 1 else 0,
        # FasterTransformer adds it for each likelier sibling, so a negative rate is what spreads the beams.
        diversity_rate=-number("beam_search_diversity_rate", 0, -100, 100) if beams > 1 else 0,
    )


def _words(name: str, row: Mapping[str, Array]) -> Words:
    """The first line has the words' ids, joined. The second has where each word ends, and then -1."""
    if name not in row:
        return ()
    ids, ends = row[name].tolist()
    bounds = list(pairwise([0, *(end for end in ends if end >= 0)]))
    if len(ids) > _MAX_WORD_TOKENS or not all(start <= end <= len(ids) for start, end in bounds):
        raise RequestError(f"{name} needs at most {_MAX_WORD_TOKENS} ids, and below them rising offsets into those.")
    return tuple(tuple(ids[start:end]) for start, end in bounds if start < end)


def _ends(text: Sequence[int], word: tuple[int, ...]) -> bool:
    return not word or tuple(text[-len(word) :]) == word
