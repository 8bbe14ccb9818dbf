"""Beam search over forks: each step of each beam is a sequence of its own, which begins from its parent's cache.

So the scheduler batches beams with everything else, and a replay recovers them, as it does any answer.
"""

import asyncio
import math
import uuid

from infercore.contract import EngineError, RowOutput, SamplerSettings, Tokenizer, TokenLogprob
from infercore.contract.params import MAX_LOGPROBS
from infercore.frontend.input_processor import Request
from infercore.frontend.stops import stop_strings
from infercore.runtime.fleet import Fleet
from infercore.runtime.sequence import FinishReason, Progress, Sequence
from infercore.sampling import Beam, BeamSearch


class BeamDriver:
    """`answers` stand for the best beams. They are never queued, and are told everything at the end."""

    def __init__(self, request: Request, answers: list[Sequence], fleet: Fleet, tokenizer: Tokenizer) -> None:
        self._request, self._answers, self._fleet, self._tokenizer = request, answers, fleet, tokenizer
        self._stops, params = stop_strings(request.params), request.params
        self._search = BeamSearch(
            params.beam_width,
            request.max_length - len(request.prompt.tokens),
            params.length_penalty,
            params.diversity_rate,
        )
        # Of one beam's tokens, no more than a width can go on, and those that end it come besides.
        wanted = MAX_LOGPROBS if self._stops else params.beam_width + len(request.end_ids)
        self._alternatives = min(max(wanted, params.logprobs or 0), MAX_LOGPROBS)
        self._sequences: dict[Beam, Sequence] = {}

    async def run(self) -> None:
        search = self._search
        try:
            while search.live:
                candidates = search.extend(await self._step())
                search.advance(candidates, [await self._has_ended(beam) for beam in candidates])
            if not search.finished:
                raise EngineError("The model gave no token that beam search could take.")
            for rank, answer in enumerate(self._answers):
                await self._deliver(search.finished[min(rank, len(search.finished) - 1)], answer)
        except Exception as error:
            self._answers[0].notify(Progress(error=error))
        finally:
            for sequence in self._sequences.values():
                self._fleet.stop(sequence, keep_cache=False)

    async def _step(self) -> list[list[TokenLogprob]]:
        """Return each live beam's likeliest next tokens."""
        live, parents, first = self._search.live, self._sequences, self._answers[0]
        events: asyncio.Queue[tuple[Beam, Progress]] = asyncio.Queue()
        heirs = {beam.parent: beam for beam in live}  # the last child takes over the cache, with no copy
        self._sequences = {beam: self._sequence(beam, parents, heirs[beam.parent] is beam, events) for beam in live}
        for beam in parents.keys() - heirs.keys():
            self._fleet.evict(parents[beam])
        self._fleet.carry_on([*self._sequences.values()])
        following: dict[Beam, list[TokenLogprob]] = {}
        while len(following) < len(live):
            beam, progress = await events.get()
            if progress.error is not None:
                raise progress.error
            if progress.output.scores:
                first.notify(Progress(RowOutput(scores=progress.output.scores)))
            if progress.finish_reason:
                following[beam] = self._allowed(beam, progress.output.logprobs)
        if not parents:
            first.reused = self._sequences[live[0]].reused
        return [following[beam] for beam in live]

    def _sequence(
        self, beam: Beam, parents: dict[Beam, Sequence], is_heir: bool, events: "asyncio.Queue[tuple[Beam, Progress]]"
    ) -> Sequence:
        prompt, params = self._request.prompt, self._request.params
        # A parent's sequence ends with the token that it drew, which its children each replace.
        tokens = [*parents[beam.parent].tokens[:-1], beam.last.token] if beam.parent and beam.last else [*prompt.tokens]
        return Sequence(
            id=uuid.uuid4().hex,
            tokens=tokens,
            max_length=len(tokens) + 1,
            settings=SamplerSettings(prompt_length=len(tokens), vocab_size=self._tokenizer.vocab_size),
            notify=lambda progress: events.put_nowait((beam, progress)),
            logprobs=self._alternatives,
            prompt_logprobs=None if beam.length else params.prompt_logprobs,
            scored=prompt.unscored,
            breakpoints=() if beam.length else prompt.breakpoints,
            spares_donor=not is_heir,
        )

    def _allowed(self, beam: Beam, reported: tuple[TokenLogprob, ...]) -> list[TokenLogprob]:
        params, top = self._request.params, reported[0].top if reported else ()
        barred = self._request.end_ids if beam.length < params.min_tokens else ()
        return [
            TokenLogprob(token, logprob, top[: params.logprobs or 0])
            for token, logprob in top
            if token < self._tokenizer.vocab_size and token not in barred and logprob > -math.inf
        ]

    async def _has_ended(self, beam: Beam) -> bool:
        if beam.last is not None and beam.last.token in self._request.end_ids:
            return True
        if not self._stops or beam.length <= self._request.params.min_tokens:
            return False
        tail = beam.steps(
            min(max(len(stop.encode()) for stop in self._stops), beam.length - self._request.params.min_tokens)
        )
        spelt = b"".join([await self._tokenizer.token_bytes(step.token) for step in tail])
        return any(stop.encode() in spelt for stop in self._stops)

    async def _deliver(self, beam: Beam, answer: Sequence) -> None:
        steps, reports = beam.steps(), self._request.params.logprobs is not None
        reason: FinishReason = "stop" if await self._has_ended(beam) else "length"
        end = steps.pop() if steps[-1].token in self._request.end_ids else None
        output = RowOutput(tuple(step.token for step in steps), tuple(steps) if reports else ())
        answer.tokens += output.tokens
        answer.notify(Progress(output, reason, None, end if reports else None))
