"""The one path that every request takes."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from infercore.contract import Message, RequestError, SamplingParams, Tokenizer, UnavailableError
from infercore.llm.choosing import place
from infercore.llm.loaded import LoadedModel
from infercore.llm.loading import load
from infercore.llm.options import Options
from infercore.runtime.generation import Generation
from infercore.runtime.prompts import EncodedPrompt, Prompt, encode_prompt
from infercore.runtime.results import Delta, Result
from infercore.runtime.stage import LOCAL

if TYPE_CHECKING:
    from infercore.cluster.head.supervisor import Supervisor

_NOT_LOADED = "The model is loading, or has been closed."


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
        self._cluster: Supervisor | None = None
        self._absence = ""

    async def __aenter__(self) -> "AsyncLLM":
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model, downloading it first if need be. A head waits until its nodes can hold the model."""
        async with self._changing:
            try:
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
        return reason or (self._model.driver.refusal if self._model else self._absence or _NOT_LOADED)

    @property
    def model_id(self) -> str:
        return self._loaded.model_id

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._loaded.context_length

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    def status(self) -> dict[str, Any]:
        """Describe the stages, the queue and the cache, as `GET /cluster` does."""
        if self._cluster is not None:
            return {"model": self._model.model_id if self._model else self._requested, **self._cluster.status()}
        alone = {
            "state": "serving" if self.ready else "waiting",
            "waiting_for": self.waiting_for,
            "nodes": [{"name": LOCAL, "state": "active"}],
            "recoveries": 0,
        }
        return {"model": self.model_id, **self._loaded.driver.status(), **alone}

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: SamplingParams | None = None) -> list[Result]:
        """Return a result for each prompt, in order. However many there are, they do not overfill the queue."""
        params = _checked(params)
        is_single = not isinstance(prompts, Sequence) or isinstance(prompts, str) or _is_one_prompt(prompts)
        batch: Any = [prompts] if is_single else prompts
        encoded = await self._encode(batch, params)
        results: dict[int, Result] = {}
        pending = enumerate(encoded)

        async def work() -> None:
            for index, prompt in pending:
                (results[index],) = await self._queue([prompt], params).results()

        at_once = max(self._loaded.driver.scheduler.limits.max_sequences // params.n, 1)
        workers = [asyncio.create_task(work()) for _ in range(min(at_once, len(encoded)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(encoded))]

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

    async def submit(self, prompts: Sequence[Prompt], params: SamplingParams | None = None) -> Generation:
        """Check and queue all the prompts, or none, and return at once. A full queue raises OverloadedError."""
        params = _checked(params)
        self._loaded.driver.scheduler.check_room(len(prompts) * params.n)
        return self._queue(await self._encode(prompts, params), params)

    @property
    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise UnavailableError(self.waiting_for)
        return self._model

    async def _load(self) -> LoadedModel:
        placement = await asyncio.to_thread(place, self._requested, self._options)
        if not self._options.has_nodes:
            return await load(placement, self._options, self._resources)
        from infercore.llm.heading import load_cluster

        return await load_cluster(placement, self._options, self._resources, partial(setattr, self, "_cluster"))

    async def _encode(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[EncodedPrompt]:
        model = self._loaded
        model.check(params)
        generates = params.max_tokens != 0
        return [
            await encode_prompt(prompt, model.tokenizer, model.context_length, generates=generates)
            for prompt in prompts
        ]

    def _queue(self, prompts: list[EncodedPrompt], params: SamplingParams) -> Generation:
        model = self._loaded
        return Generation(model.driver, model.tokenizer, prompts, params, model.defaults, model.context_length)


def _checked(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}.", "params")
    return params or SamplingParams()


def _is_one_prompt(items: Sequence[object]) -> bool:
    return len(items) > 0 and isinstance(items[0], Integral | Mapping)
