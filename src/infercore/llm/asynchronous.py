"""The one path that every request takes."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from infercore.contract import ConfigError, Message, RequestError, SamplingParams, Tokenizer, UnavailableError, checks
from infercore.contract.params import amended
from infercore.frontend.generation import Generation
from infercore.frontend.input_processor import Request
from infercore.frontend.meter import Meter
from infercore.frontend.pieces import spelt_out
from infercore.frontend.prompts import Prompt
from infercore.frontend.results import Delta, Result, Score, score_of
from infercore.frontend.totals import Totals
from infercore.llm.draft_model import load_draft
from infercore.llm.loaded import LoadedModel
from infercore.llm.local import load
from infercore.llm.options import Options
from infercore.llm.placement import Placement, place
from infercore.llm.status import alone, combined
from infercore.runtime.speculation.policy import Speculation

if TYPE_CHECKING:
    from infercore.cluster.head.replicas import Replicas

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
"""The controls of all the prompts, or those of each."""

_NOT_LOADED = "The model is loading, or has been closed."
_ONLY_SCORES: dict[str, Any] = {"max_tokens": 0, "min_tokens": 0, "n": 1, "prompt_logprobs": 0}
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

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Return a result for each prompt, in order. However many there are, they do not overfill the queue."""
        batch = _listed(prompts)
        pairs = zip(batch, _for_each(params, batch), strict=True)
        requests = [request async for request in self._loaded.process(pairs)]
        results: dict[int, Result] = {}
        pending = enumerate(requests)

        async def work() -> None:
            for index, request in pending:
                (results[index],) = await self._queue([request]).results()

        at_once = max(self.max_sequences // max((request.params.n for request in requests), default=1), 1)
        workers = [asyncio.create_task(work()) for _ in range(min(at_once, len(requests)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(requests))]

    async def score(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Score]:
        """Return each prompt's tokens with their log-probabilities. Of `params`, only what shapes a prompt counts."""
        batch = _listed(prompts)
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

    async def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result:
        """Return the assistant's next turn."""
        if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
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
        with self._loaded.fleet.reserved(sum(own.n for own in each)):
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
        placement = await asyncio.to_thread(place, self._requested, self._options)
        has_draft = self._options.draft_model is not None
        draft = await load_draft(placement, self._options, self._resources) if has_draft else None
        speculation = draft.speculation if draft else Speculation() if self._options.speculate else None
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
        return Generation(self._loaded.fleet, self._meter, self.tokenizer, requests)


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


def _listed(prompts: Any) -> Sequence[Prompt]:
    is_list = isinstance(prompts, Sequence) and not isinstance(prompts, str)
    several: Sequence[Prompt] = prompts
    return several if is_list and not (prompts and isinstance(prompts[0], Integral | Mapping)) else [prompts]
