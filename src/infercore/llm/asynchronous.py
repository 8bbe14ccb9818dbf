"""The one path that every request takes."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from infercore.contract import (
    Array,
    ConfigError,
    InfercoreError,
    Message,
    RequestError,
    SamplingParams,
    Tokenizer,
    UnavailableError,
    checks,
)
from infercore.contract.params import amended
from infercore.frontend.generation import Generation
from infercore.frontend.input_processor import Request
from infercore.frontend.meter import Meter
from infercore.frontend.pieces import spelt_out
from infercore.frontend.pooling import Input, Pooled, Ranked, ranked
from infercore.frontend.prompts import Prompt
from infercore.frontend.results import Delta, Result, Score, score_of
from infercore.frontend.totals import Totals
from infercore.llm.batch import Batch, listed, progress_bar
from infercore.llm.draft_model import load_draft
from infercore.llm.loaded import LoadedModel
from infercore.llm.local import load
from infercore.llm.options import Options
from infercore.llm.placement import Placement, place
from infercore.llm.status import alone, combined
from infercore.runtime.speculation.policy import Speculation

if TYPE_CHECKING:
    from infercore.cluster.head.replicas import Replicas

Prompts: TypeAlias = Prompt | Iterable[Prompt]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
"""The controls of all the prompts, or those of each."""

_NOT_LOADED = "The model is loading, or has been closed."
_ONLY_SCORES: dict[str, Any] = {"max_tokens": 0, "min_tokens": 0, "n": 1, "beam_width": 1, "prompt_logprobs": 0}
_MAX_DETOKENIZED = 2**18


class AsyncLLM:
    """A model for asyncio programs. `async with` loads it and frees it. Use it from one event loop.

    `model` is a Hugging Face id or a folder. `infercore.llm.Options` lists the keyword arguments.
    A prompt is text, a list of token ids, or a list of chat messages.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._requested = None if model is None else os.fspath(model)
        self._options = Options(**options)
        self._resources = AsyncExitStack()
        self._changing = asyncio.Lock()
        self._model: LoadedModel | None = None
        self._cluster: Replicas | None = None
        self._placement: Placement | None = None
        self._absence = ""
        self._meter = Meter()
        self._process_id = os.getpid()

    async def __aenter__(self) -> "AsyncLLM":
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model, downloading it first if need be. A head node waits until its nodes can hold the model."""
        async with self._changing:
            try:
                self._process_id = self._process_id if self._model else os.getpid()
                self._model = self._model or await self._load()
                self._absence = ""
            except BaseException as error:
                self._cluster, self._absence = None, str(error) if isinstance(error, UnavailableError) else ""
                if isinstance(error, Exception) or self._options.has_nodes:  # else `close` waits for the loading thread
                    await self._resources.aclose()
                raise

    async def close(self) -> None:
        """Free the model. Unfinished requests raise UnavailableError."""
        async with self._changing:
            self._model = self._cluster = None
            await self._resources.aclose()

    @property
    def ready(self) -> bool:
        """Whether requests are accepted."""
        return self.waiting_for is None

    @property
    def waiting_for(self) -> str | None:
        """Why requests are refused, if they are."""
        reason = self._cluster and self._cluster.waiting_for
        return reason or (self._model.fleet.refusal if self._model else self._absence or _NOT_LOADED)

    @property
    def model_id(self) -> str:
        return self._loaded.model_id

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._loaded.context_length

    @property
    def max_sequences(self) -> int:
        """How many answers are generated at once."""
        return sum(driver.limits.max_sequences for driver in self._loaded.fleet.usable)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    def status(self) -> dict[str, Any]:
        """Describe the stages, the queue and the cache, as `GET /cluster` does."""
        model = self._model
        replicas = self._cluster.status() if self._cluster else [alone(model, self._options, self.waiting_for)]
        return {
            "model": model.model_id if model else self._requested,
            **combined(replicas, self.waiting_for, self._meter),
            "moves": model.fleet.moves if model else 0,
        }

    @overload
    async def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        progress: bool | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[Result]: ...

    @overload
    async def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool | None = None, return_exceptions: bool
    ) -> list[Result | InfercoreError]: ...

    async def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """Return a result for each prompt, in order. However many there are, they do not overfill the queue.

        Args:
            progress: Whether to show a bar. By default there is one for several prompts, on a terminal.
            return_exceptions: Put a bad prompt's error in the place of its result, and answer the others.
        """
        each = listed(prompts)
        pairs = zip(each, _for_each(params, each), strict=True)
        with progress_bar(len(each), progress) as advance:
            batch = Batch(len(each), keeps_going=return_exceptions, on_done=advance)
            await batch.check(self._loaded, pairs)
            return await batch.run(self._queue, self.max_sequences)

    async def embed(
        self,
        inputs: Input | Iterable[Input],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Array:
        """Return float32 `[N, D]`, or for one text or list of ids `[D]`. Too long an input is refused, or truncated.

        Args:
            dimensions: Keep only the first so many, before normalising.
            normalize: Whether each has a length of 1. By default, as the model's files say.
            prompt_name: Put one of the model's prompts before each text, such as `query`.
        """
        each = inputs if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable) else list(inputs)
        is_one = not isinstance(each, list) or any(isinstance(first, Integral) for first in each[:1])
        pooled = await self.pool(
            [each] if is_one else each,
            dimensions=dimensions,
            normalize=normalize,
            prompt_name=prompt_name,
            truncate=truncate,
        )
        return pooled.vectors[0] if is_one else pooled.vectors

    async def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """Return the documents with their scores, the most relevant first."""
        each = [documents] if isinstance(documents, str) else list(documents)
        most = None if top_n is None else checks.number("top_n", top_n, int, 0, math.inf)
        return ranked(await self.pool(each, query=checks.text("query", query), truncate=truncate), each)[:most]

    async def pool(
        self,
        inputs: Sequence[Any],
        *,
        query: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        max_tokens: int | None = None,
    ) -> Pooled:
        """Do as `embed` does for a list, or with a `query` as `rerank` does, and count the tokens too.

        Args:
            max_tokens: Cut each text to so many first.
        """
        (model := self._loaded).require("embed" if query is None else "rerank")
        assert model.pooling is not None
        model.pooling.check_dimensions(dimensions)
        with model.fleet.reserved(1):
            sequences = await model.pooling.encode(
                inputs,
                self.context_length,
                query=query,
                prompt_name=prompt_name,
                truncate=truncate,
                max_tokens=max_tokens,
            )
        pooled = await model.pooling.run(sequences, model.fleet, self._meter)
        return replace(pooled, vectors=model.pooling.shaped(pooled.vectors, dimensions, normalize))

    async def score(self, prompts: Prompts, params: Params = None) -> list[Score]:
        """Return each prompt's tokens with their log-probabilities. Of `params`, only what shapes a prompt counts."""
        batch = listed(prompts)
        only_scores = [amended(each, **_ONLY_SCORES) for each in _for_each(params, batch)]
        return [await score_of(result, self.tokenizer) for result in await self.generate(batch, only_scores)]

    async def tokenize(
        self, prompt: Prompt, params: SamplingParams | None = None, *, limit: int | None = None
    ) -> list[int]:
        """Return the ids that the model would be given, even if they are more than the context holds.

        Text of far more than `limit` tokens, and twice the context, is refused without being encoded.
        """
        (checked,) = _for_each(params, [prompt])
        if isinstance(prompt, str) and not (prompt or checked.add_bos or checked.suffix or checked.documents):
            return []
        most = math.inf if limit is None else max(limit, 2 * self.context_length)
        encoder = self._loaded.input_processor.encoder(self.context_length, most)
        return list((await encoder.encode(prompt, checked)).tokens)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with any special ones."""
        checked = checks.listed("tokens", tokens, _MAX_DETOKENIZED)
        ids = await asyncio.to_thread(checks.in_vocabulary, "tokens", checked, self.tokenizer.vocab_size)
        return await spelt_out(self.tokenizer, ids)

    @overload
    async def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result: ...

    @overload
    async def chat(self, messages: Iterable[Sequence[Message]], params: Params = None) -> list[Result]: ...

    async def chat(self, messages: Any, params: Params = None) -> Result | list[Result]:
        """Return the assistant's next turn, or given several conversations, that of each."""
        if isinstance(messages, Iterable) and not isinstance(messages, str | Mapping):
            messages = list(messages)
            if all(map(_is_chat, messages)) and messages:
                return await self.generate(messages, params)
        if not _is_chat(messages):
            raise RequestError("messages must be a list of objects, each with a role and a content.", "messages")
        (result,) = await (await self.submit([messages], params)).results()
        return result

    async def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncGenerator[Delta, None]:
        """Yield an answer as it is generated. Closing the iterator cancels the rest."""
        with await self.submit([prompt], params) as generation:
            async for delta in generation:
                yield delta

    async def submit(self, prompts: Sequence[Prompt], params: Params = None) -> Generation:
        """Check and queue all the prompts, or none, and return at once. A full queue raises OverloadedError."""
        each = _for_each(params, prompts)
        requests, totals = [], Totals()
        with self._loaded.fleet.reserved(sum(max(own.n, own.beam_width) for own in each)):
            async with aclosing(self._loaded.process(zip(prompts, each, strict=True))) as processed:
                async for request in processed:
                    totals.add(request)
                    requests.append(request)
        return self._queue(requests)

    @property
    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise UnavailableError(self.waiting_for)
        check_process(self._process_id)
        return self._model

    async def _load(self) -> LoadedModel:
        placement, self._placement = self._placement, None
        placement = placement or await asyncio.to_thread(place, self._requested, self._options)
        speculates = self._options.speculate and placement.model.pooler is None
        has_draft = self._options.draft_model is not None
        draft = await load_draft(placement, self._options, self._resources) if has_draft else None
        speculation = draft.speculation if draft else Speculation() if speculates else None
        model = await self._load_stages(placement)
        if has_draft and all(driver.limits.draft_cost is None for driver in model.fleet.drivers):
            raise ConfigError("The draft model is of no use, since a stage's engine cannot check drafts.")
        model.fleet.prepare_each(lambda driver: driver.speculate(speculation, draft))
        return model

    async def _load_stages(self, placement: Placement) -> LoadedModel:
        if not self._options.has_nodes:
            return await load(placement, self._options, self._resources)
        from infercore.llm.cluster import load_cluster

        return await load_cluster(placement, self._options, self._resources, partial(setattr, self, "_cluster"))

    def _queue(self, requests: list[Request]) -> Generation:
        return Generation(self._loaded.fleet, self._meter, self.tokenizer, self._loaded.pacer, requests)


def loaded_model(llm: AsyncLLM) -> LoadedModel | None:
    """For the core alone."""
    return llm._model


def settings_of(llm: AsyncLLM) -> tuple[str | None, Options, Meter]:
    """For the core alone: the model that was asked for, its options, and what counts its requests."""
    return llm._requested, llm._options, llm._meter


def prepare(llm: AsyncLLM, memory: int, meter: Meter, placement: Placement | None = None) -> None:
    """For the core alone: the next `start` takes no more `memory`, and opens no checkpoint if given a `placement`."""
    llm._options, llm._meter, llm._placement = replace(llm._options, memory=memory), meter, placement


def check_process(owner: int) -> None:
    """A forked child has the model's memory, but none of its threads or connections, and would wait for ever."""
    if os.getpid() != owner:
        raise ConfigError(
            "This model was loaded before the process forked, and works only in the parent. Load it in the child, "
            "with multiprocessing's 'spawn' start method, or share it between threads."
        )


def _for_each(params: Params, prompts: Sequence[Prompt]) -> Sequence[SamplingParams]:
    if isinstance(params, SamplingParams | None):
        return [params or SamplingParams()] * len(prompts)
    is_listed = isinstance(params, Sequence) and len(params) == len(prompts)
    if not (is_listed and all(isinstance(each, SamplingParams) for each in params)):
        raise RequestError("params must be a SamplingParams, or a list with one for each prompt.", "params")
    return params


def _is_chat(messages: object) -> bool:
    return isinstance(messages, list | tuple) and all(isinstance(message, Mapping) for message in messages)
