"""One request from the caller's side."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from functools import partial

from infercore.contract import Tokenizer, TokenLogprob, UnavailableError
from infercore.frontend.beams import BeamDriver
from infercore.frontend.inbox import Inbox, Pacer
from infercore.frontend.input_processor import Request
from infercore.frontend.meter import Meter
from infercore.frontend.offload import paced
from infercore.frontend.output_processor import OutputProcessor
from infercore.frontend.results import Choice, Delta, Result, Usage
from infercore.frontend.totals import Totals, held_bytes
from infercore.runtime.fleet import Fleet
from infercore.runtime.sequence import Progress, Sequence

_READS_A_TURN = 32
_PACED_FROM = 64  # answers, running or waiting
_NOTHING = Progress()


class Generation:
    """A request that is already queued. Iterate it once for deltas, or await `results`.

    Leaving its `with` block cancels whatever is unfinished.

    Attributes:
        prompts: The token ids of each prompt, as in its `Result`.
        documents_used: For each prompt, how many of the documents fitted.
    """

    def __init__(self, fleet: Fleet, meter: Meter, tokenizer: Tokenizer, pacer: Pacer, requests: list[Request]) -> None:
        totals = Totals()
        for request in requests:
            totals.add(request)
        self._requests = requests
        self.prompts = [request.prompt.own_tokens for request in requests]
        self.documents_used = [request.prompt.documents_used for request in requests]
        self._fleet, self._meter = fleet, meter
        self._inbox = Inbox(pacer)
        self._answers: list[OutputProcessor] = []
        self._sequences: list[Sequence] = []
        self._spans: list[range] = []  # each prompt's answers
        request_id = uuid.uuid4().hex
        for request in requests:
            self._spans.append(span := range(len(self._answers), len(self._answers) + request.params.n))
            scores: list[TokenLogprob] = []
            if request.params.prompt_logprobs is not None:
                self._inbox.order(span)
            for index, settings in zip(span, request.settings, strict=True):
                self._answers.append(OutputProcessor(index, request, tokenizer, scores))
                sequence = Sequence(
                    id=f"{request_id}-{index}",
                    tokens=list(request.prompt.tokens),
                    max_length=request.max_length,
                    settings=settings,
                    notify=partial(self._inbox.put, index),
                    end_ids=request.end_ids,
                    logprobs=request.params.logprobs,
                    prompt_logprobs=request.params.prompt_logprobs if index == span.start else None,
                    scored=request.prompt.unscored,
                    breakpoints=request.prompt.breakpoints,
                    logits_state=request.logits_state.copy() if request.logits_state else None,
                )
                self._sequences.append(sequence)
        self._unfinished = len(self._answers)
        self._times = [time.perf_counter()] * len(self._answers)  # of each one's last token, or else of the request
        self._uncounted = {span.start for span in self._spans}
        searches = [(each, span) for each, span in zip(requests, self._spans, strict=True) if each.searches_beams]
        for index in (index for _, span in searches for index in span):
            self._sequences[index].finished = True  # as far as the scheduler is concerned
        fleet.submit([sequence for sequence in self._sequences if not sequence.finished])
        drivers = (
            BeamDriver(each, self._sequences[span.start : span.stop], fleet, tokenizer) for each, span in searches
        )
        self._searches = [asyncio.create_task(driver.run()) for driver in drivers]

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self

    async def __anext__(self) -> Delta:
        inbox = self._inbox
        while self._unfinished:
            if not (backlog := len(inbox)):
                await self._arrival()
            elif not backlog % _READS_A_TURN:  # a long backlog must not hold the event loop
                await asyncio.sleep(0)
            index, progress, when = inbox.take()
            if (answer := self._answers[index]).is_done:  # tokens that were sampled past a stop string
                continue
            if (delta := answer.read_plain(progress)) is not None and delta.finish_reason is None:
                self._meter.generated_tokens += (count := len(delta.tokens))
                self._meter.between_tokens.add(when - self._times[index], count)
                self._times[index] = when
                return delta
            if progress.error is not None:
                self._end("error")
                raise progress.error
            answer.scores += progress.output.scores
            if progress.output.tokens or progress.finish_reason:
                delta = delta or await answer.read(progress)
                self._count(delta, when)
                if delta.finish_reason:
                    self._fleet.stop(self._sequences[index], keep_cache=True)
                    self._unfinished = max(self._unfinished - 1, 0)
                return delta
        raise StopAsyncIteration

    @property
    def usage(self) -> Usage:
        """The counts over all prompts, for what has been read so far."""
        return self._usage(self._spans)

    def cancel(self) -> None:
        """Stop all unfinished answers, and free their caches."""
        self._end("cancelled")

    def held_bytes(self, *, with_read: bool) -> int:
        """Estimate the memory of its prompts and its unread tokens, and if its reader keeps them, of those read too."""

        def new_tokens(index: int) -> int:
            sequence = self._sequences[index]
            return len(sequence.tokens) - sequence.prompt_length - (0 if with_read else self._answers[index].length)

        pairs = zip(self._requests, self._spans, strict=True)
        return sum(held_bytes(request, sum(map(new_tokens, span))) for request, span in pairs)

    def undelivered(self) -> AbstractContextManager[None]:
        """For as long as the block lasts, its finished answers keep their places in the queue."""
        return self._fleet.holding(self._sequences)

    async def results(self) -> list[Result]:
        """Wait for every answer, and return one result for each prompt."""
        pieces: list[list[Delta]] = [[] for _ in self._answers]
        with self:
            async for delta in self:
                pieces[delta.index].append(delta)
        choices = [_join(each) async for each in paced(pieces)]
        return [
            Result(
                prompt,
                tuple(self._answers[span.start].scores),
                tuple(choices[span.start : span.stop]),
                self._usage([span]),
                documents_used=used,
            )
            for span, prompt, used in zip(self._spans, self.prompts, self.documents_used, strict=True)
        ]

    def _arrival(self) -> "asyncio.Future[None]":
        answer = self._answers[0]
        if len(self._answers) == 1 and self._fleet.load >= _PACED_FROM and answer.may_wait:
            return self._inbox.paced_arrival(answer.may_stop_at, joins=answer.takes_runs)
        return self._inbox.arrival()

    def _end(self, reason: str) -> None:
        self._meter.endings[reason] += self._unfinished
        self._unfinished = 0
        self._inbox.clear()  # a cached sequence keeps the inbox alive
        self._inbox.put(0, _NOTHING)  # which wakes the reader
        for search in self._searches:
            search.cancel()
        for sequence in self._sequences:
            self._fleet.stop(sequence, keep_cache=False)

    def _count(self, delta: Delta, when: float) -> None:
        meter, index, count = self._meter, delta.index, len(delta.tokens)
        if index in self._uncounted:
            self._uncounted.remove(index)
            meter.prompt_tokens += self._sequences[index].prompt_length
            meter.cached_tokens += self._sequences[index].reused or 0
        if count:
            seconds, self._times[index] = when - self._times[index], when
            meter.generated_tokens += count
            if self._answers[index].length == count:
                meter.first_token.add(seconds)
            else:
                meter.between_tokens.add(seconds, count)
        if delta.finish_reason and self._unfinished:
            meter.endings[delta.finish_reason] += 1

    def _usage(self, spans: list[range]) -> Usage:
        firsts = [self._sequences[span.start] for span in spans]
        return Usage(
            prompt_tokens=sum(sequence.prompt_length for sequence in firsts),
            completion_tokens=sum(self._answers[index].length for span in spans for index in span),
            cached_tokens=sum(sequence.reused or 0 for sequence in firsts),
        )


def _join(deltas: list[Delta]) -> Choice:
    if not deltas or (last := deltas[-1]).finish_reason is None:
        raise UnavailableError("The request was cancelled before its answers were finished.")
    return Choice(
        text="".join(delta.text for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        finish_reason=last.finish_reason,
        reasoning_content="".join(delta.reasoning_content for delta in deltas),
        tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
        stop_string=last.stop_string,
        end_logprob=last.end_logprob,
    )
