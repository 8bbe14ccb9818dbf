"""Keeps the pipeline fed with the scheduler's plans."""

import asyncio
import logging
import time
from collections.abc import Callable
from collections.abc import Sequence as Listed
from itertools import islice
from typing import Any

from infercore.contract import EngineError, InfercoreError, RowOutput, UnavailableError
from infercore.runtime.events import Events
from infercore.runtime.pipeline import Pipeline
from infercore.runtime.plan import Limits, Plan
from infercore.runtime.scheduler import Scheduler
from infercore.runtime.sequence import Progress, Sequence, common_length
from infercore.runtime.speculation.draft_model import DraftModel
from infercore.runtime.speculation.policy import Speculation
from infercore.runtime.stage import StageInfo

logger = logging.getLogger(__name__)

RETRY_S = 1

_IDLE_CHECK_S = 0.2
_NEWEST_WAITING = 8
_SLICE_S = 0.01


class Driver:
    """Each plan flies in a task of its own, so the event loop turns between steps even if an engine never waits."""

    def __init__(self, pipeline: Pipeline, limits: Limits, events: Events | None = None) -> None:
        self.events = events or Events()
        self._scheduler, self._pipeline = Scheduler(limits), pipeline
        self._is_paused = self._wants_rest = self._waking = self._gives_up = False
        self._refusal: str | None = None
        self._on_change: Callable[[], None] = lambda: None
        self._draft_model: DraftModel | None = None
        self._loop = asyncio.get_running_loop()
        self._flights: set[asyncio.Task[None]] = set()
        self._landing = asyncio.Lock()  # it is fair, which keeps the plans in order
        self._probe: asyncio.Task[None] | None = None

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._scheduler

    @property
    def limits(self) -> Limits:
        return self._scheduler.limits

    @property
    def stages(self) -> Listed[StageInfo]:
        """Those in use, or while it is paused, the last ones."""
        return self._pipeline.stages

    @property
    def load(self) -> int:
        """How many sequences are running or waiting. `room` is the most that new requests may bring that to."""
        return self._scheduler.load

    @property
    def room(self) -> int:
        return self._scheduler.room

    @property
    def waiting(self) -> tuple[Sequence, ...]:
        return tuple(self._scheduler.waiting)

    @property
    def outgrown(self) -> list[Sequence]:
        """The waiting sequences that the present stages have too little room for."""
        return self._scheduler.outgrown

    @property
    def is_paused(self) -> bool:
        return self._is_paused

    @property
    def wants_rest(self) -> bool:
        """Whether something is waiting in `rest`."""
        return self._wants_rest

    @property
    def refusal(self) -> str | None:
        """Why requests are being refused, if they are."""
        return self._refusal

    @property
    def gives_up(self) -> bool:
        """Whether its answers are about to be failed, and not kept waiting."""
        return self._gives_up

    def watch(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` whenever it pauses or resumes, when an answer outgrows it, and before it gives up."""
        self._on_change = on_change

    def speculate(self, speculation: Speculation | None, draft_model: DraftModel | None) -> None:
        self._scheduler.speculation, self._draft_model = speculation, draft_model

    async def rest(self) -> None:
        """Wait until it is idle. Meanwhile, new answers go to other replicas if they can."""
        self._wants_rest = True
        try:
            while self.load:  # noqa: ASYNC110
                await asyncio.sleep(_IDLE_CHECK_S)
        finally:
            self._wants_rest = False

    def cached_length(self, sequence: Sequence) -> int:
        """Return how many of a prompt's leading tokens are cached here, or are about to be."""
        newest = islice(reversed(self._scheduler.waiting), _NEWEST_WAITING if self.limits.fork else 0)
        queued = (min(common_length(sequence.tokens, other.tokens), sequence.reusable) for other in newest)
        return max((self._scheduler.cache_manager.cached_length(sequence), *queued))

    def withdraw(self, sequence: Sequence) -> None:
        """Give up a waiting sequence, for another driver to take."""
        self._scheduler.withdraw(sequence)

    def take(self, sequence: Sequence) -> None:
        self._scheduler.add([sequence])
        self._wake()

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if not sequence.finished:
            self._scheduler.stop(sequence, keep_cache=keep_cache)
            self._wake()

    def evict(self, sequence: Sequence) -> None:
        if sequence.finished and sequence in self._scheduler.cache_manager:
            self._scheduler.cache_manager.release(sequence)
            self._wake()

    def pause(self) -> None:
        """Give up the pipeline, with its steps in flight and its caches. Answers wait, and requests still queue."""
        self._is_paused = True
        while self._flights:
            self._flights.pop().cancel()
        if self._draft_model is not None:
            self._draft_model.forget()
        self._scheduler.restart(self._scheduler.limits)
        self._on_change()

    def resume(self, pipeline: Pipeline, limits: Limits) -> None:
        """Carry on, after `pause`, with stages whose caches are empty."""
        self._pipeline, self._is_paused, self._refusal, self._gives_up = pipeline, False, None, False
        self._scheduler.restart(limits)
        self._on_change()
        self._wake()

    def hold(self, reason: str) -> None:
        """Refuse every request until `resume`. The answers that it has go on waiting."""
        self._refusal = reason

    def refuse(self, reason: str) -> None:
        """Fail whatever is unfinished, and every request until `resume`."""
        self._refusal, self._gives_up = reason, True
        self._on_change()
        self.fail((*self._scheduler.running, *self._scheduler.waiting), UnavailableError(reason))

    def fail(self, sequences: Listed[Sequence], error: Exception) -> None:
        reason = str(error) if isinstance(error, InfercoreError) else "The server's log has the cause."
        self.events.add_failed(len(sequences), reason)
        for sequence in sequences:
            sequence.notify(Progress(error=error))
            self._scheduler.stop(sequence, keep_cache=False)

    def status(self) -> dict[str, Any]:
        scheduler, usage, pipeline = self._scheduler, self._scheduler.cache_manager.usage, self._pipeline
        return {
            "stages": [
                {
                    "node": stage.node,
                    "engine": stage.engine_name,
                    "start_layer": stage.shard.start_layer,
                    "end_layer": stage.shard.end_layer,
                    "device": stage.capabilities.device,
                    "precision": stage.capabilities.precision,
                    "steps": pipeline.steps,
                    "busy_seconds": seconds,
                }
                for stage, seconds in zip(pipeline.stages, pipeline.busy_seconds, strict=True)
                if not self._is_paused
            ],
            "events": list(self.events),
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "drafted_tokens": scheduler.drafted,
            "accepted_tokens": scheduler.accepted,
            "cache": {
                "capacity_tokens": 0 if self._is_paused else self.limits.kv_tokens,
                "running_tokens": usage.running_tokens,
                "idle_tokens": usage.tokens - usage.running_tokens,
            },
        }

    async def close(self) -> None:
        """Fail whatever is unfinished, and wait for the steps in flight."""
        self._is_paused = True
        self.refuse("infercore shut down before this answer was finished.")
        if self._probe is not None:
            self._probe.cancel()
        if pending := {*self._flights, *filter(None, [self._probe])}:
            await asyncio.wait(pending)

    def _sit_out(self, error: UnavailableError) -> None:
        """A stage's server is away, and its caches with it. Refuse requests until an empty step succeeds."""
        if not self._is_paused and self._probe is None:
            logger.warning("%s", error)
            self.refuse(str(error))
            if self._draft_model is not None:
                self._draft_model.forget()
            self._probe = self._loop.create_task(self._await_return(self._scheduler.release_idle()))

    async def _await_return(self, releases: tuple[str, ...]) -> None:
        while True:
            try:
                await self._pipeline.run(Plan((), (), [], (), releases))
                break
            except (EngineError, UnavailableError) as error:
                self._refusal = str(error)
                await asyncio.sleep(RETRY_S)
        logger.info("The engine is back.")
        self._refusal, self._probe, self._gives_up = None, None, False

    def _wake(self) -> None:
        # Not at once: requests that arrive in the same turn of the loop then share a step.
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._launch)

    def _launch(self) -> None:
        self._waking, preemptions = False, self._scheduler.preemptions
        while not self._is_paused and len(self._flights) < self._scheduler.limits.depth:
            try:
                plan = self._scheduler.schedule()
            except Exception as error:
                logger.exception("A step could not be planned.")
                self.fail((*self._scheduler.running, *self._scheduler.waiting), error)
                break
            if plan is None:
                break
            self._flights.add(self._loop.create_task(self._fly(plan)))
        if self._scheduler.preemptions != preemptions and self.outgrown:
            self._on_change()

    async def _fly(self, plan: Plan) -> None:
        try:
            if self._draft_model is not None:
                plan = await self._draft_model.fill(plan)
                if asyncio.current_task() not in self._flights:  # a stage takes `pause` for a failure of its engine
                    return
            await self._land(plan, await self._pipeline.run(plan))
        except UnavailableError as error:
            self._sit_out(error)
        except Exception as error:
            logger.error("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG) or not isinstance(error, EngineError))
            async with self._landing:
                self._scheduler.fail(plan, error)
        finally:
            self._flights.discard(asyncio.current_task())
        # Readers were woken first, so one that finds a stop string can end its sequence before another step.
        self._wake()

    async def _land(self, plan: Plan, outputs: tuple[RowOutput, ...]) -> None:
        """A row's grammar or DRY penalty may take milliseconds, so the event loop turns between slow rows."""
        async with self._landing:
            due = time.perf_counter() + _SLICE_S
            for sequence, row, output in zip(plan.sequences, plan.rows, outputs, strict=True):
                if output.error is not None:
                    logger.error("%s", output.error)
                self._scheduler.complete(sequence, row, output)
                if time.perf_counter() > due:
                    await asyncio.sleep(0)
                    due = time.perf_counter() + _SLICE_S
