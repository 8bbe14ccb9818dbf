"""A driver that saves long prompts' caches as they are computed, and restores them in place of computing."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from infercore.contract import Array, CachePart
from infercore.runtime.disk.entries import Chain, Entry
from infercore.runtime.disk.files import UnusableFileError
from infercore.runtime.disk.folder import PrefixFolder
from infercore.runtime.disk.prefix import SHORTEST, Prefix
from infercore.runtime.driver import Driver
from infercore.runtime.pipeline import LocalPipeline
from infercore.runtime.plan import Limits
from infercore.runtime.prefix_reuse import Hit
from infercore.runtime.sequence import Sequence
from infercore.runtime.stage import Stage

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_BLOCK_SIZE = 128
# Each bounds both the memory and what is copied between two steps, but for the one entry that crosses it.
_WRITE_BYTES, _READ_BYTES = 128 << 20, 64 << 20


class _Export(NamedTuple):
    prefix: Prefix
    entry: Entry
    sequence_id: str
    snapshot: str


class DiskDriver(Driver):
    """Files are read and written on one thread, in order, so an entry counts as stored once its write is queued.

    Exports enter the pipeline ahead of the next plan, whose releases therefore cannot take what they read. Only if
    the disk falls behind may a prefix be evicted unsaved. `model` must differ whenever the weights do.
    """

    def __init__(self, pipeline: LocalPipeline, limits: Limits, folder: PrefixFolder, model: str) -> None:
        super().__init__(pipeline, limits)
        self._local, self._folder = pipeline, folder
        self._block_size = math.lcm(_BLOCK_SIZE, limits.cache.block_size)
        self._identity = repr([model, self._block_size, *map(_format_of, pipeline.stages)])
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="infercore-disk")
        self._prefixes: dict[Sequence, Prefix | None] = {}  # None until the folder has been looked at
        self._unwritten: dict[Entry, int] = {}  # with each one's size
        self._restoring: set[Sequence] = set()
        self._reading = asyncio.Lock()
        self._pending: set[asyncio.Future[Any]] = set()
        self._scheduler.extend_hit = self._extend_hit

    def take(self, sequence: Sequence) -> None:
        if sequence.prompt_length > SHORTEST:
            self._prefixes[sequence] = None
            self._start(self._look_up(sequence))
        super().take(sequence)

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if sequence in self._prefixes and not self._is_paused:
            self._save()
        super().stop(sequence, keep_cache=keep_cache)

    async def close(self) -> None:
        """Finish saving all that has been computed."""
        exports = self._due()
        await super().close()
        while self._pending or exports:
            if self._pending:
                await asyncio.wait(self._pending)
            elif exports := [each for each in exports if each.prefix.lacks(each.entry, self._stored)]:
                await self._export(exports)
        self._thread.shutdown()

    @property
    def _stored(self) -> frozenset[Entry]:
        return self._folder.entries.union(self._unwritten) if self._unwritten else self._folder.entries

    def _launch(self) -> None:
        if not self._is_paused:
            self._save()
        super()._launch()
        for sequence, prefix in self._prefixes.items():
            if prefix and sequence.is_importing and sequence not in self._restoring:
                self._restoring.add(sequence)
                self._start(self._restore(prefix, set(self._flights)))

    def _extend_hit(self, sequence: Sequence, hit: Hit) -> Hit | None:
        if sequence not in self._prefixes:
            return hit
        return None if (prefix := self._prefixes[sequence]) is None else prefix.extend(hit, self._stored)

    async def _look_up(self, sequence: Sequence) -> None:
        used_ns, length = time.time_ns(), sequence.prompt_length

        def look() -> Chain:
            chain = Chain(self._identity, sequence.tokens[:length], self._block_size)
            self._folder.refresh()
            stored = self._folder.entries
            self._folder.touch([*stored.intersection(chain.blocks), *chain.states_among(stored, length)], used_ns)
            return chain

        needs_state = self.limits.cache.trimmable_length is not None
        self._prefixes[sequence] = Prefix(sequence, await self._on_thread(look), needs_state, used_ns, length)

    async def _restore(self, prefix: Prefix, earlier: Collection[asyncio.Task[None]]) -> None:
        """`earlier` has the plan that makes room for the sequence, and forks it."""
        sequence, unread, length = prefix.sequence, deque(prefix.restored), prefix.restored[-1].end
        try:
            if earlier:
                await asyncio.wait(earlier)
            async with self._reading:
                started = time.perf_counter()
                while unread and not sequence.finished:
                    await self._import(sequence, await self._on_thread(self._read, unread), length)
            if not sequence.finished:
                logger.info("Restored a prefix of %d tokens in %.2f s.", length, time.perf_counter() - started)
        except (OSError, UnusableFileError) as error:
            path = self._folder.path / unread[0].name if unread else self._folder.path
            logger.warning("Cannot use %s, so its tokens are computed again: %s.", path, _reason(error))
            prefix.distrust(unread[0].end - 1 if unread else 0)
        except Exception as error:
            logger.warning("Cannot restore a prefix, so it is computed again: %s.", _reason(error))
            prefix.distrust(0)
        self._restoring.remove(sequence)
        self._scheduler.end_import(sequence, is_whole=bool(prefix.restored))

    def _read(self, unread: deque[Entry]) -> dict[Entry, list[Array]]:
        """Take the first few entries. After an error, the first that is left is the one at fault."""
        read, size = {}, 0
        while unread and size < _READ_BYTES:
            try:
                arrays = read[unread[0]] = self._folder.read(unread[0])
            except UnusableFileError:
                self._folder.delete([unread[0]])
                raise
            size += sum(map(len, arrays))
            unread.popleft()
        return read

    async def _import(self, sequence: Sequence, read: dict[Entry, list[Array]], length: int) -> None:
        if sequence.finished:  # its release may be on its way, and an import behind that would never be freed
            return
        async with self._local.between_steps():
            for entry, arrays in read.items():
                for (stage, part), data in zip(self._parts(entry), arrays, strict=True):
                    await stage.engine.import_cache(sequence.id, part, data, length)

    def _save(self) -> None:
        if (exports := self._due()) and sum(self._unwritten.values()) < _WRITE_BYTES:
            self._start(self._export(exports), wakes=False)

    def _due(self) -> list[_Export]:
        """Return all that can be exported now, and forget the prompts that will have no more."""
        manager, exports = self._scheduler.cache_manager, list[_Export]()
        for sequence, prefix in list(self._prefixes.items()):
            if prefix is None:
                continue
            if sequence.isolated_until and prefix.restored:  # a fault, which may have come with those entries
                prefix.distrust(0)
            due = []
            if sequence in manager:
                due = prefix.due(self._stored, snapshots := manager.snapshots_of(sequence))
                exports += [_Export(prefix, each, sequence.id, snapshots.get(each.end, "")) for each in due]
            if not due and (sequence.finished or sequence.cached >= sequence.prompt_length):
                del self._prefixes[sequence]
        return exports

    async def _export(self, exports: list[_Export]) -> None:
        async with self._local.between_steps():
            room = _WRITE_BYTES - sum(self._unwritten.values())
            for prefix, entry, sequence_id, snapshot in exports:
                if room <= 0:
                    break
                if entry in self._unwritten or not prefix.lacks(entry, self._folder.entries):
                    continue
                try:
                    arrays = [
                        await stage.engine.export_cache(snapshot if part.is_state else sequence_id, part)
                        for stage, part in self._parts(entry)
                    ]
                except Exception as error:
                    self._give_up(prefix, error)
                else:
                    self._queue(prefix, entry, arrays)
                    room -= self._unwritten[entry]

    def _queue(self, prefix: Prefix, entry: Entry, arrays: list[Array]) -> None:
        spared, replaced = {*prefix.chain.blocks, *prefix.states}, prefix.replaced_by(entry, self._stored)

        def write() -> None:
            try:
                if not prefix.has_failed:
                    self._folder.write(entry, arrays, prefix.used_ns, spared)
                    self._folder.delete(replaced)
            except Exception as error:
                self._give_up(prefix, error)

        prefix.exported.add(entry)
        self._unwritten[entry] = sum(map(len, arrays))
        (writing := self._on_thread(write)).add_done_callback(lambda _: self._unwritten.pop(entry))
        self._start(writing)

    def _give_up(self, prefix: Prefix, error: Exception) -> None:
        prefix.has_failed = True
        logger.warning("Cannot save all of a prefix in %s: %s.", self._folder.path, _reason(error))

    def _parts(self, entry: Entry) -> list[tuple[Stage, CachePart]]:
        """Return whose part each of an entry's arrays is."""
        end, stages = entry.end, self._local.stages
        start = end - (self._block_size if entry.kind == "block" else end % self._block_size)
        parts = [(stage, CachePart(start, end)) for stage in stages if start < end]
        with_state = (stage for stage in stages if stage.capabilities.cache.trimmable_length is not None)
        return parts + [(stage, CachePart(end, end, is_state=True)) for stage in with_state if entry.kind != "block"]

    def _on_thread(self, work: Callable[..., _Result], *arguments: object) -> asyncio.Future[_Result]:
        return self._loop.run_in_executor(self._thread, work, *arguments)

    def _start(self, work: Awaitable[None], *, wakes: bool = True) -> None:
        self._pending.add(future := asyncio.ensure_future(work))
        future.add_done_callback(self._pending.remove)
        if wakes:
            future.add_done_callback(lambda _: self._wake())


def _format_of(stage: Stage) -> tuple[object, ...]:
    able = stage.capabilities
    return stage.engine_name, stage.shard.layers, able.precision, able.cache_format, able.cache.trimmable_length


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
