"""The same model, for programs that do not use asyncio."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, overload

from infercore.contract import Array, InfercoreError, Message, SamplingParams, UnavailableError
from infercore.frontend.pooling import Input, Ranked
from infercore.frontend.prompts import Prompt
from infercore.frontend.results import Delta, Result, Score
from infercore.llm.asynchronous import AsyncLLM, Params, Prompts, check_process
from infercore.llm.batch import listed

_Result = TypeVar("_Result")


class LLM:
    """Loads a model, and frees it on `close` or at the end of a `with` block.

    It takes the same arguments as `AsyncLLM`, which it runs on a thread of its own. Calls from
    several threads are batched together.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._llm = AsyncLLM(model, **options)
        self._closed, self._process_id = False, os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="infercore", daemon=True)
        self._thread.start()
        try:
            self._wait(self._llm.start())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def model_id(self) -> str:
        return self._llm.model_id

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._llm.context_length

    @overload
    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        progress: bool | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[Result]: ...

    @overload
    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool | None = None, return_exceptions: bool
    ) -> list[Result | InfercoreError]: ...

    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """Return a result for each prompt, in order. See `AsyncLLM.generate`."""
        each = listed(prompts)  # an iterator is the caller's own code, which should run on its thread
        return self._wait(self._llm.generate(each, params, progress=progress, return_exceptions=return_exceptions))

    def embed(
        self,
        inputs: Input | Iterable[Input],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Array:
        """Return a vector for each input. See `AsyncLLM.embed`."""
        each: Any = list(inputs) if isinstance(inputs, Iterator) else inputs
        shape: dict[str, Any] = {"dimensions": dimensions, "normalize": normalize}
        return self._wait(self._llm.embed(each, **shape, prompt_name=prompt_name, truncate=truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """Return the documents with their scores, the most relevant first."""
        each = list(documents) if isinstance(documents, Iterator) else documents
        return self._wait(self._llm.rerank(query, each, top_n=top_n, truncate=truncate))

    def score(self, prompts: Prompts, params: Params = None) -> list[Score]:
        """Return each prompt's tokens with their log-probabilities."""
        return self._wait(self._llm.score(listed(prompts), params))

    def tokenize(self, prompt: Prompt, params: SamplingParams | None = None) -> list[int]:
        """Return the ids that the model would be given."""
        return self._wait(self._llm.tokenize(prompt, params))

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with any special ones."""
        return self._wait(self._llm.detokenize(tokens))

    @overload
    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result: ...

    @overload
    def chat(self, messages: Iterable[Sequence[Message]], params: Params = None) -> list[Result]: ...

    def chat(self, messages: Any, params: Params = None) -> Result | list[Result]:
        """Return the assistant's next turn, or given several conversations, that of each."""
        each: Any = list(messages) if isinstance(messages, Iterator) else messages
        return self._wait(self._llm.chat(each, params))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Delta, None, None]:
        """Yield an answer as it is generated. Closing the iterator cancels the rest."""
        deltas = self._llm.stream(prompt, params)
        try:
            while (delta := self._wait(_next(deltas))) is not None:
                yield delta
        finally:
            if not self._closed:
                asyncio.run_coroutine_threadsafe(_finish(deltas), self._loop)

    def close(self) -> None:
        """Free the model. Unfinished requests raise UnavailableError."""
        if not self._closed and self._process_id == os.getpid():  # a forked child must leave the parent's alone
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        await self._llm.close()
        # Other threads may be waiting for these, and must get their errors before the loop stops.
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _wait(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        if self._closed or self._process_id != os.getpid():
            work.close()
            check_process(self._process_id)
            raise UnavailableError("The model has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this stops the work


async def _next(deltas: AsyncGenerator[Delta, None]) -> Delta | None:
    return await anext(deltas, None)


async def _finish(deltas: AsyncGenerator[Delta, None]) -> None:
    # If Ctrl-C cancelled a read, the generator is still running, and that cancellation closes it.
    if not getattr(deltas, "ag_running", False):
        await deltas.aclose()
