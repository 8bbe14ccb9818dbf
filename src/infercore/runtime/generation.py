"""One request from the caller's side: its sequences' tokens, read back as text."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

from infercore.contract import RequestError, SamplingParams, Tokenizer, TokenLogprob, UnavailableError
from infercore.runtime.driver import Driver
from infercore.runtime.prompts import EncodedPrompt
from infercore.runtime.results import Choice, Delta, Result, Usage
from infercore.runtime.sequence import Progress, Sequence
from infercore.sampling.defaults import resolve
from infercore.text.stops import StopFilter
from infercore.text.stream import StreamDecoder

MAX_LOGPROBS_IN_ALL = 1_000_000


@dataclass
class _Answer:
    sequence: Sequence
    decoder: StreamDecoder
    stops: StopFilter
    scores: list[TokenLogprob] = field(default_factory=list)
    length: int = 0
    done: bool = False


class Generation:
    """A request that is already queued. Iterate it once for deltas, or await `results`.

    Leaving its `with` block cancels whatever is unfinished.

    Attributes:
        prompts: The token ids of each prompt.
    """

    def __init__(
        self,
        driver: Driver,
        tokenizer: Tokenizer,
        prompts: list[EncodedPrompt],
        params: SamplingParams,
        defaults: SamplingParams,
        context_length: int,
    ) -> None:
        self.prompts = [prompt.tokens for prompt in prompts]
        self._driver = driver
        self._encoded = prompts
        self._n = params.n
        # Unbounded, but a sequence puts in no more than a context of tokens, however slow its reader is.
        self._inbox: asyncio.Queue[tuple[int, Progress] | None] = asyncio.Queue()
        self._answers: list[_Answer] = []
        request_id = uuid.uuid4().hex
        budget = context_length if params.max_tokens is None else params.max_tokens
        for tokens in self.prompts:
            for settings in resolve(params, defaults, len(tokens), tokenizer.vocab_size):
                index = len(self._answers)
                sequence = Sequence(
                    id=f"{request_id}-{index}",
                    tokens=list(tokens),
                    max_length=min(len(tokens) + budget, context_length),
                    settings=settings,
                    notify=partial(_deliver, self._inbox, index),
                    end_ids=frozenset() if params.ignore_eos else tokenizer.eos_token_ids,
                    logprobs=params.logprobs,
                    prompt_logprobs=params.prompt_logprobs,
                )
                self._answers.append(_Answer(sequence, StreamDecoder(tokenizer), StopFilter(params.stop)))
        _check_logprob_count([answer.sequence for answer in self._answers])
        self._unfinished = len(self._answers)
        driver.submit([answer.sequence for answer in self._answers])

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self

    async def __anext__(self) -> Delta:
        while self._unfinished and (item := await self._inbox.get()) is not None:
            index, progress = item
            if self._answers[index].done:  # tokens that were sampled past a stop string
                continue
            if progress.error is not None:
                self.cancel()
                raise progress.error
            self._answers[index].scores += progress.output.scores
            if progress.output.tokens or progress.finish_reason:
                return await self._read(index, progress)
        raise StopAsyncIteration

    @property
    def usage(self) -> Usage:
        """The counts over all prompts, for what has been read so far."""
        return self._usage(self._answers)

    def cancel(self) -> None:
        """Stop all unfinished answers, and free their caches."""
        self._unfinished = 0
        self._inbox.put_nowait(None)
        for answer in self._answers:
            self._driver.stop(answer.sequence, keep_cache=False)

    async def results(self) -> list[Result]:
        """Wait for every answer, and return one result for each prompt."""
        pieces: list[list[Delta]] = [[] for _ in self._answers]
        with self:
            async for delta in self:
                pieces[delta.index].append(delta)
        results = []
        for first, prompt in zip(range(0, len(pieces), self._n), self.prompts, strict=True):
            own = slice(first, first + self._n)
            choices = tuple(map(_join, pieces[own]))
            results.append(Result(prompt, tuple(self._answers[first].scores), choices, self._usage(self._answers[own])))
        return results

    async def _read(self, index: int, progress: Progress) -> Delta:
        answer, output, reason = self._answers[index], progress.output, progress.finish_reason
        is_first = answer.length == 0
        if is_first and not (prompt := self._encoded[index // self._n]).is_chat:
            await answer.decoder.follow(prompt.tokens)
        text = "".join([answer.stops.push(await answer.decoder.push(token)) for token in output.tokens])
        answer.length += len(output.tokens)
        if answer.stops.stopped:
            reason = "stop"
            self._driver.stop(answer.sequence, keep_cache=True)
        if reason:
            text += answer.stops.flush()
            answer.done = True
            self._unfinished = max(self._unfinished - 1, 0)
        return Delta(index, text, output.tokens, output.logprobs, tuple(answer.scores) if is_first else (), reason)

    def _usage(self, answers: list[_Answer]) -> Usage:
        firsts = [answer.sequence for answer in answers[:: self._n]]
        return Usage(
            prompt_tokens=sum(sequence.prompt_length for sequence in firsts),
            completion_tokens=sum(answer.length for answer in answers),
            cached_tokens=sum(sequence.reused or 0 for sequence in firsts),
        )


def _check_logprob_count(sequences: list[Sequence]) -> None:
    count = 0
    for sequence in sequences:
        if sequence.prompt_logprobs is not None:
            count += sequence.prompt_length * (1 + sequence.prompt_logprobs)
        if sequence.logprobs is not None:
            count += (sequence.max_length - sequence.prompt_length) * (1 + sequence.logprobs)
    if count > MAX_LOGPROBS_IN_ALL:
        raise RequestError(
            f"The request could return {count} log-probabilities, and the limit is {MAX_LOGPROBS_IN_ALL}. "
            "Lower max_tokens, n or the number of alternatives.",
            "logprobs",
        )


def _deliver(inbox: "asyncio.Queue[tuple[int, Progress] | None]", index: int, progress: Progress) -> None:
    inbox.put_nowait((index, progress))


def _join(deltas: list[Delta]) -> Choice:
    if not deltas or deltas[-1].finish_reason is None:
        raise UnavailableError("The request was cancelled before its answers were finished.")
    return Choice(
        text="".join(delta.text for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        finish_reason=deltas[-1].finish_reason,
    )
