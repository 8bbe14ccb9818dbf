"""Keeps the pipeline fed with the scheduler's plans."""

import asyncio
import logging
from typing import Any

from infercore.contract import EngineError, UnavailableError
from infercore.runtime.pipeline import Pipeline
from infercore.runtime.scheduler import Plan, Scheduler
from infercore.runtime.sequence import Progress, Sequence

logger = logging.getLogger(__name__)


class Driver:
    """Each plan flies in a task of its own, so the event loop turns between steps even if an engine never waits."""

    def __init__(self, scheduler: Scheduler, pipeline: Pipeline) -> None:
        self.scheduler = scheduler
        self.pipeline = pipeline
        self._loop = asyncio.get_running_loop()
        self._flights: set[asyncio.Task[None]] = set()
        self._waking = False
        self._closed = False

    def submit(self, sequences: list[Sequence]) -> None:
        if self._closed:
            raise UnavailableError("The model has been closed.")
        self.scheduler.add(sequences)
        self._wake()

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if not sequence.finished:
            self.scheduler.stop(sequence, keep_cache=keep_cache)
            self._wake()

    def status(self) -> dict[str, Any]:
        scheduler, accounts, stages = self.scheduler, self.scheduler.accounts, self.pipeline.stages
        return {
            "stages": [
                {
                    "node": stage.node,
                    "engine": stage.engine_name,
                    "start_layer": stage.shard.start_layer,
                    "end_layer": stage.shard.end_layer,
                    "device": stage.capabilities.device,
                    "precision": stage.capabilities.precision,
                }
                for stage in stages
            ],
            "nodes": [{"name": name} for name in dict.fromkeys(stage.node for stage in stages)],
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "recoveries": 0,  # a stage in this process cannot be lost
            "preemptions": scheduler.preemptions,
            "cache": {
                "capacity_tokens": accounts.max_tokens,
                "running_tokens": accounts.running_tokens,
                "idle_tokens": accounts.idle_tokens,
            },
        }

    async def close(self) -> None:
        """Fail whatever is unfinished, and wait for the steps in flight."""
        self._closed = True
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            self.scheduler.stop(sequence, keep_cache=False)
            sequence.notify(Progress(error=UnavailableError("infercore shut down before this answer was finished.")))
        if self._flights:
            await asyncio.wait(set(self._flights))

    def _wake(self) -> None:
        # Not at once: requests that arrive in the same turn of the loop then share a step.
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._launch)

    def _launch(self) -> None:
        self._waking = False
        while not self._closed and len(self._flights) < self.scheduler.limits.depth:
            if (plan := self.scheduler.schedule()) is None:
                break
            self._flights.add(self._loop.create_task(self._fly(plan)))

    async def _fly(self, plan: Plan) -> None:
        try:
            self.scheduler.complete(plan, await self.pipeline.run(plan))
        except EngineError as error:
            logger.error("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
            self.scheduler.fail(plan, error)
        finally:
            self._flights.discard(asyncio.current_task())
        # Readers were woken first, so one that finds a stop string can end its sequence before another step.
        self._wake()
