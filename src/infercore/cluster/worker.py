"""Runs one machine's stage of a cluster, on a node or on the head node."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from infercore.cluster.errors import NodeError
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.group.stages import LeaderStage, follow
from infercore.cluster.step import Step, Tally
from infercore.contract import Batch, Capabilities, ConfigError, EngineError, Shard, UnavailableError
from infercore.engine import EngineConfig, machine
from infercore.plugins import EngineSpec
from infercore.runtime.stage import NOT_A_NUMBER, Stage, open_stage

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

MAX_STAGES = 256
"""A head node has one step in flight for each stage, so no more than this many can be waiting anywhere."""

_EVERY_STEP = 2**63


class Worker:
    """Does one thing at a time, in order, and never abandons an engine halfway through a call.

    An engine in a group lasts no longer than its mesh, which is closed first so that the engine waits for nobody.
    """

    def __init__(self, name: str, spec: EngineSpec, config: EngineConfig, vocab_size: int) -> None:
        self._finished = 0
        self._mesh: Mesh | None = None
        self._name, self._spec, self._config, self._vocab_size = name, spec, config, vocab_size
        self._stage: Stage | None = None
        self._resources = AsyncExitStack()
        self._epoch: int | None = None
        self._sink: Callable[[Step], None] = lambda _: None
        self._cached: set[str] = set()
        self._snapshots: set[str] = set()
        self._busy_seconds = 0.0
        self._queue: asyncio.Queue[Callable[[], Awaitable[None]] | None] = asyncio.Queue()
        self._task = asyncio.create_task(self._work())

    @property
    def is_loaded(self) -> bool:
        return self._stage is not None

    @property
    def finished(self) -> int:
        """The number of the last step that has left in this epoch. One that waits for its group holds up none."""
        return _EVERY_STEP if self._mesh is not None and self._mesh.is_waiting else self._finished

    async def load(self, shard: Shard, mesh: Mesh | None = None) -> Capabilities:
        """Load `shard`, or this member's slice of it, unless that is what is loaded."""
        self._stop(keep=mesh)
        return await self._in_turn(partial(self._load, shard, mesh))

    async def follow(self, step: Step) -> None:
        """Take part in a step of the group's leader."""

        async def run() -> None:
            if self._stage is not None and self._mesh is not None:
                await follow(self._stage, self._mesh, step)

        await self._in_turn(run)

    async def unload(self) -> None:
        self._stop()
        await self._in_turn(self._unload)

    async def begin(self, epoch: int, sink: Callable[[Step], None]) -> None:
        """Empty the cache, and from now on run the steps of `epoch` and hand them to `sink`."""

        async def reset() -> None:
            if self._stage is None:
                raise NodeError("No layers are loaded.")
            await self._stage.release((*self._cached, *self._snapshots))
            self._cached.clear()
            self._snapshots.clear()
            self._epoch, self._sink, self._busy_seconds, self._finished = epoch, sink, 0.0, 0

        self._epoch = None
        await self._in_turn(reset)

    def put(self, step: Step) -> None:
        if self._queue.qsize() > MAX_STAGES:
            raise NodeError(f"More than {MAX_STAGES} steps are waiting.")
        self._queue.put_nowait(partial(self._run, step))

    async def close(self) -> None:
        """Free the engine, once it has finished what it is doing."""
        self._stop()
        self._queue.put_nowait(None)
        await asyncio.shield(self._task)

    def _stop(self, keep: Mesh | None = None) -> None:
        self._epoch = None
        if self._mesh is not None and self._mesh is not keep:
            self._mesh.close()

    async def _work(self) -> None:
        while (job := await self._queue.get()) is not None:
            try:
                await job()
            except Exception:  # the head node will find the step overdue, and the worker must outlive that
                logger.exception("A step was lost.")
        await self._unload()

    async def _in_turn(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """If the caller gives up, work that has not begun is skipped, and work that has is finished."""
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        async def job() -> None:
            try:
                if not future.done():
                    result = await work()
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                if not future.done():
                    future.set_exception(error)

        self._queue.put_nowait(job)
        result: _Result = await future
        return result

    async def _load(self, shard: Shard, mesh: Mesh | None) -> Capabilities:
        shard = replace(shard, model_id=self._config.model_id)
        if self._stage is None or self._stage.shard != shard or self._mesh is not mesh:
            await self._unload()
            self._mesh = mesh
            config = replace(self._config, free_memory=machine.free_memory(), group=mesh.group if mesh else None)
            try:
                self._stage = await open_stage(self._spec, config, shard, self._resources)
                if self._stage.capabilities.generates is not None:
                    raise ConfigError("This model generates by itself, so it cannot be part of a cluster.")
                if mesh is not None and not config.is_follower:
                    self._stage = LeaderStage(**vars(self._stage), mesh=mesh)
            except Exception:
                await self._unload()
                raise
        return self._stage.capabilities

    async def _unload(self) -> None:
        had_stage, self._stage = self._stage is not None, None
        self._cached.clear()
        self._snapshots.clear()
        try:
            await self._resources.aclose()
        except Exception as error:
            logger.warning("The %s engine did not close cleanly: %s", self._spec.name, error)
        if had_stage:  # the next stage needs this one's memory
            gc.collect()
            machine.return_freed_memory()

    async def _run(self, step: Step) -> None:
        if step.epoch != self._epoch or (stage := self._stage) is None:
            return
        started = time.perf_counter()
        self._cached.update((row.sequence_id for row in step.rows), (fork.target for fork in step.forks))
        self._cached.difference_update(step.releases)
        self._snapshots.update(row.save for row in step.rows if row.save is not None)
        self._snapshots.difference_update(step.releases)
        if step.rows and (step.hidden is None) != stage.shard.is_first_layer():
            step = step.failed(f"{self._name} was sent a step that is not for layer {stage.shard.start_layer}.")
        if step.error is not None:
            await stage.release(step.releases)
        else:
            step = await self._compute(stage, step)
        self._busy_seconds += time.perf_counter() - started
        if step.epoch == self._epoch and not (self._mesh and self._mesh.is_broken):  # the head node hears of that
            self._sink(replace(step, tallies=(*step.tallies, Tally(self._busy_seconds, len(self._cached)))))
            self._finished = step.number

    async def _compute(self, stage: Stage, step: Step) -> Step:
        batch = Batch(stage.shard, step.rows, step.tokens, step.hidden, step.forks, step.releases)
        try:
            result = await stage.step(batch, self._vocab_size)
        except EngineError as error:
            logger.debug("A step failed.", exc_info=True)
            if self._mesh is not None and self._mesh.culprit:  # whose own words name it
                return replace(step.failed(str(error.__cause__ or error)), failed_rank=self._mesh.culprit)
            return step.failed(f"On {self._name}: {error}")
        except UnavailableError as error:
            return replace(step.failed(str(error)), is_fatal=True)
        if stage.shard.is_last_layer():
            return Step(step.epoch, step.number, outputs=result.outputs, tallies=step.tallies)
        hidden = result.hidden if step.rows else None
        if len(step.rows) == 1 and hidden is not None and "float" in hidden.dtype.name and np.isnan(hidden).any():
            return step.failed(f"On {self._name}: {NOT_A_NUMBER}")  # or the last stage would be blamed
        return replace(step, hidden=hidden)
