"""Embeddings and reranking: checks a request's inputs, feeds them to the scheduler, and finishes what it pooled."""

import asyncio
import uuid
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from infercore.contract import Array, ModelError, RequestError, SamplerSettings, Tokenizer, checks
from infercore.frontend.meter import Meter
from infercore.frontend.offload import Lane
from infercore.frontend.segments import Segments, encode_segments
from infercore.models.pooler import Pooler
from infercore.runtime.fleet import Fleet
from infercore.runtime.sequence import Progress, Sequence
from infercore.tokenization.huggingface import HuggingFaceTokenizer

Input: TypeAlias = str | Listed[int]

_ENCODED_AT_ONCE = 64
_NO_SAMPLING = SamplerSettings()


@dataclass(frozen=True)
class Pooled:
    """`vectors` is float32, with a row for each input. A reranker's row is its one score."""

    vectors: Array
    prompt_tokens: int


@dataclass(frozen=True)
class Ranked:
    """One document, with its place among those that were given."""

    index: int
    score: float
    document: str


def ranked(pooled: Pooled, documents: Listed[str]) -> list[Ranked]:
    """Return a reranker's documents, the most relevant first."""
    scores = pooled.vectors[:, 0].tolist()
    return sorted(map(Ranked, range(len(scores)), scores, documents), key=lambda each: -each.score)


class PoolingProcessor:
    """Making one reads the weights of the pooler's steps, which blocks."""

    def __init__(self, pooler: Pooler, tokenizer: Tokenizer, hidden_size: int, token_types: int) -> None:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise ModelError("A model that embeds or reranks needs a tokenizer.json.")
        self._pooler, self._tokenizer, self._has_types = pooler, tokenizer, token_types > 1
        self._steps, self._lane, self._requests = [read() for read in pooler.steps], Lane(), 0
        (sample,) = tokenizer.encode_each(["a"])
        self._frame = {end: sample.ids[end] for end in (0, -1) if sample.ids and sample.sequence_ids[end] is None}
        try:
            self.width = self._project(np.zeros((1, hidden_size), np.float32)).shape[1]
        except ValueError:
            raise ModelError("The shapes of the weights after the pooling do not fit the model's.") from None

    async def encode(
        self,
        inputs: Listed[Any],
        context_length: int,
        *,
        query: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        max_tokens: int | None = None,
    ) -> list[Sequence]:
        """Return a sequence for each input, or refuse them all. With a `query`, the inputs are its documents."""
        field, prompt = "input" if query is None else "documents", self._prompt(prompt_name)
        if not isinstance(truncate, bool):
            raise RequestError(f"truncate must be true or false, not {truncate!r:.40}.", "truncate")
        before = () if query is None else (prompt + checks.text("query", query),)
        most = 2**31 if max_tokens is None else checks.number("max_tokens_per_doc", max_tokens, int, 1, 2**31)
        prompt_length = self._prompt_length(prompt)
        sequences = []
        for start in range(0, len(inputs), _ENCODED_AT_ONCE):
            some = {f"{field}[{start + i}]": each for i, each in enumerate(inputs[start : start + _ENCODED_AT_ONCE])}
            encoded = await self._lane.run(partial(self._encode, prompt, context_length, most), before, some)
            for name, each in zip(some, encoded, strict=True):
                _check_length(name, each, context_length, may_cut=truncate)
                sequences.append(self._sequence(each, prompt_length * isinstance(some[name], str)))
            await asyncio.sleep(0)
        return sequences

    async def run(self, sequences: list[Sequence], fleet: Fleet, meter: Meter) -> Pooled:
        """Requests share two steps' places in the queue, so a long one neither fills it nor holds up others."""
        driver, counts = fleet.usable[0], [len(each.unpooled) for each in sequences]
        places = min(2 * driver.limits.max_sequences, driver.room // 2)
        ended: asyncio.Queue[Progress] = asyncio.Queue()
        fleet.check_room(1)
        self._requests, queued = self._requests + 1, 0
        try:
            for done in range(len(sequences)):
                for sequence in sequences[queued : done + max(places // self._requests, 1)]:
                    sequence.notify = ended.put_nowait
                    fleet.carry_on([sequence])
                    queued += 1
                if (error := (await ended.get()).error) is not None:
                    raise error
        finally:
            self._requests -= 1
            for sequence in sequences[:queued]:
                fleet.stop(sequence, keep_cache=False)
        meter.prompt_tokens += (tokens := sum(each.prompt_length for each in sequences))
        meter.cached_tokens += sum(each.reused or 0 for each in sequences)
        if not sequences:
            return Pooled(np.empty((0, self.width), np.float32), 0)
        sums = [each.pooled for each in sequences]
        return Pooled(await self._lane.run(self._finish, sums, counts), tokens)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None:
            checks.number("dimensions", dimensions, int, 1, self.width)

    def shaped(self, vectors: Array, dimensions: int | None, normalize: bool | None) -> Array:
        """Keep the first `dimensions`, and then scale to a length of 1, if that is asked for or the model does so."""
        kept = np.ascontiguousarray(vectors[:, :dimensions])
        if self._pooler.normalizes if normalize is None else normalize:
            kept /= np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
        return kept

    def _prompt(self, name: str | None) -> str:
        """As in sentence-transformers, every model has `query` and `document`, though they may be empty."""
        prompts = self._pooler.prompts
        passage = next((prompts[each] for each in ("document", "passage", "corpus") if prompts.get(each)), "")
        known = {"query": "", **prompts, "document": passage}
        if name is not None and not (isinstance(name, str) and name in known):
            raise RequestError(f"The model has no prompt {name!r:.40}. It has: {', '.join(known)}.", "prompt_name")
        return known.get(name or str(self._pooler.default_prompt), "")

    def _prompt_length(self, prompt: str) -> int:
        """It counts the special tokens before the prompt, and not those after it."""
        if self._pooler.pools_prompt or not prompt:
            return 0
        owners = self._tokenizer.encode_each([self._cased(prompt)])[0].sequence_ids
        return max((place + 1 for place, owner in enumerate(owners) if owner is not None), default=0)

    def _cased(self, text: str) -> str:
        return text.lower() if self._pooler.lowers_case else text

    def _encode(
        self, prompt: str, context_length: int, most: int, before: tuple[str, ...], inputs: dict[str, Any]
    ) -> list[Segments]:
        texts, encoded, vocab_size = {}, {}, self._tokenizer.vocab_size
        for name, each in inputs.items():
            if isinstance(each, str) or before:
                text = checks.text(name, each)
                texts[name] = tuple(map(self._cased, (*before, text) if before else (prompt + text,)))
            elif isinstance(each, Listed | np.ndarray) and not isinstance(each, bytes):
                self._check_frame(name, each)
                encoded[name] = Segments(checks.in_vocabulary(name, [*each[:context_length]], vocab_size), len(each))
            else:
                raise RequestError(f"{name} must be text or a list of token ids, not {each!r:.40}.", name)
        segments = encode_segments(self._tokenizer, [*texts.values()], context_length, most)
        for name, each in zip(texts, segments, strict=True):
            if max(each.tokens, default=0) >= vocab_size:
                checks.in_vocabulary(name, each.tokens, vocab_size)
            encoded[name] = each
        return [encoded[name] for name in inputs]

    def _check_frame(self, name: str, ids: Listed[Any] | Array) -> None:
        """LangChain sends the ids of OpenAI's tokenizer, which would be embedded as nonsense."""
        if len(ids) and self._frame and not any(np.array_equal(ids[end], own) for end, own in self._frame.items()):
            raise RequestError(
                f"{name} lacks the special tokens that this model puts around a text, so its ids seem to be another "
                "tokenizer's. Send text. In LangChain, set check_embedding_ctx_length=False.",
                name,
            )

    def _sequence(self, segments: Segments, prompt_length: int) -> Sequence:
        return Sequence(
            id=uuid.uuid4().hex,
            tokens=segments.tokens,
            max_length=len(segments.tokens),
            settings=_NO_SAMPLING,
            notify=lambda _: None,
            unpooled=self._pooler.positions(len(segments.tokens), prompt_length),
            second_segment=segments.second if self._has_types else None,
        )

    def _finish(self, sums: list[Array], counts: list[int]) -> Array:
        return self._project(np.stack(sums) / np.array(counts, np.float32)[:, None])

    def _project(self, means: Array) -> Array:
        for step in self._steps:
            means = step(means)
        return means


def _check_length(name: str, segments: Segments, context_length: int, *, may_cut: bool) -> None:
    if not segments.tokens:
        raise RequestError(f"{name} has no tokens.", name)
    if (len(segments.tokens) if may_cut else segments.length) > context_length:
        raise RequestError(
            f"{name} has {segments.length} tokens or more, and the model's maximum context length is "
            f"{context_length} tokens. Shorten it, or set truncate.",
            name,
            "context_length_exceeded",
        )
