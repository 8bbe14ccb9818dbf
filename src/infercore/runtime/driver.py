"""Keeps the pipeline fed with the scheduler's plans."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from infercore.contract import EngineError, UnavailableError
from infercore.runtime.pipeline import Pipeline
from infercore.runtime.scheduler import Limits, Plan, Scheduler
from infercore.runtime.sequence import Progress, Sequence
from infercore.runtime.speculation.draft_model import DraftModel

logger = logging.getLogger(__name__)

RETRY_S = 1


class Driver:
    """Each plan flies in a task of its own, so the event loop turns between steps even if an engine never waits.

    Attributes:
        pipeline: The one in use, or while the driver is paused, the last one.
        refusal: Why requests are being refused, if they are.
        wants_rest: Whether a better pipeline is waiting for this one to be idle.
        on_change: Is called when it pauses or resumes, and before it fails any answers.
    """

    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self.scheduler = Scheduler(limits)
        self.pipeline = pipeline
        self.is_paused = self.wants_rest = False
        self.refusal: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.draft_model: DraftModel | None = None
        self._loop = asyncio.get_running_loop()
        self._flights: set[asyncio.Task[None]] = set()
        self._waking = False
        self._probe: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.load

    def take(self, sequence: Sequence) -> None:
        self.scheduler.add([sequence])
        self._wake()

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if not sequence.finished:
            self.scheduler.stop(sequence, keep_cache=keep_cache)
            self._wake()

    def pause(self) -> None:
        """Give up the pipeline, with its steps in flight and its caches. Answers wait, and requests still queue."""
        self.is_paused = True
        while self._flights:
            self._flights.pop().cancel()
        if self.draft_model is not None:
            self.draft_model.forget()
        self.scheduler.restart(self.scheduler.limits)
        self.on_change()

    def resume(self, pipeline: Pipeline, limits: Limits) -> None:
        """Carry on, after `pause`, with stages whose caches are empty."""
        self.pipeline, self.is_paused, self.refusal = pipeline, False, None
        self.scheduler.restart(limits)
        self.on_change()
        self._wake()

    def refuse(self, reason: str) -> None:
        """Fail whatever is unfinished, and every request until `resume`."""
        self.refusal = reason
        self.on_change()
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            self.scheduler.stop(sequence, keep_cache=False)
            sequence.notify(Progress(error=UnavailableError(reason)))

    def status(self) -> dict[str, Any]:
        scheduler, cache_manager, pipeline = self.scheduler, self.scheduler.cache_manager, self.pipeline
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
                if not self.is_paused
            ],
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "drafted_tokens": scheduler.drafted,
            "accepted_tokens": scheduler.accepted,
            "cache": {
                "capacity_tokens": 0 if self.is_paused else cache_manager.max_tokens,
                "running_tokens": cache_manager.running_tokens,
                "idle_tokens": cache_manager.idle_tokens,
            },
        }

    async def close(self) -> None:
        """Fail whatever is unfinished, and wait for the steps in flight."""
        self.is_paused = True
        self.refuse("infercore shut down before this answer was finished.")
        if self._probe is not None:
            self._probe.cancel()
        if pending := {*self._flights, *filter(None, [self._probe])}:
            await asyncio.wait(pending)

    def _sit_out(self, error: UnavailableError) -> None:
        """A stage's server is away, and its caches with it. Refuse requests until an empty step succeeds."""
        if not self.is_paused and self._probe is None:
            logger.warning("%s", error)
            self.refuse(str(error))
            for idle in list(self.scheduler.cache_manager):
                self.scheduler.cache_manager.release(idle)
            if self.draft_model is not None:
                self.draft_model.forget()
            self._probe = self._loop.create_task(self._await_return())

    async def _await_return(self) -> None:
        while True:
            try:
                await self.pipeline.run(Plan((), (), [], (), self.scheduler.cache_manager.take_changes()[1]))
                break
            except (EngineError, UnavailableError) as error:
                self.refusal = str(error)
                await asyncio.sleep(RETRY_S)
        logger.info("The engine is back.")
        self.refusal = self._probe = None

    def _wake(self) -> None:
        # Not at once: requests that arrive in the same turn of the loop then share a step.
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._launch)

    def _launch(self) -> None:
        self._waking = False
        while not self.is_paused and len(self._flights) < self.scheduler.limits.depth:
            if (plan := self.scheduler.schedule()) is None:
                break
            self._flights.add(self._loop.create_task(self._fly(plan)))

    async def _fly(self, plan: Plan) -> None:
        try:
            if self.draft_model is not None:
                plan = await self.draft_model.fill(plan)
                if asyncio.current_task() not in self._flights:  # a stage takes `pause` for a failure of its engine
                    return
            self.scheduler.complete(plan, await self.pipeline.run(plan))
        except EngineError as error:
            logger.error("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
            self.scheduler.fail(plan, error)
        except UnavailableError as error:
            self._sit_out(error)
        finally:
            self._flights.discard(asyncio.current_task())
        # Readers were woken first, so one that finds a stop string can end its sequence before another step.
        self._wake()
