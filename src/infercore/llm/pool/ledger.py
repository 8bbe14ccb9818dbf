"""Loads and unloads a pool's models, so that their memory never adds up to more than the budget."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import Coroutine
from typing import Any

from infercore.contract import ConfigError, OverloadedError, UnavailableError
from infercore.engine import machine
from infercore.engine.sizes import format_size
from infercore.frontend.meter import Meter
from infercore.llm.asynchronous import prepare
from infercore.llm.pool import policy
from infercore.llm.pool.member import Member, Survey

logger = logging.getLogger(__name__)

_SHARE_OF_FREE = 0.9


class Ledger:
    """Room is made for one model at a time, in the order that they asked. A busy model finishes before it leaves.

    Attributes:
        budget: With no `--memory`, it is unknown until a model's device has been surveyed.
        spare: What the first model is given beyond its usual, since no other will want it.
    """

    def __init__(self, budget: int | None, meter: Meter, most_waiting: int) -> None:
        self.budget, self.spare = budget, 0
        self._meter, self._most_waiting, self._waiting = meter, most_waiting, 0
        self._members: set[Member] = set()  # those that hold memory, or are about to
        self._making_room, self._changed = asyncio.Lock(), asyncio.Event()
        self._is_closed = False

    def budget_after(self, survey: Survey) -> int:
        self.budget = int(survey.usable * _SHARE_OF_FREE) if self.budget is None else self.budget
        return self.budget

    async def acquire(self, member: Member, survey: Survey | None = None) -> None:
        """Return once the model is loaded. It stays so until `release`."""
        if (member.is_draining or not member.is_loaded) and self._waiting >= self._most_waiting:
            raise OverloadedError(f"{self._waiting} requests already wait for a model to load. Try again shortly.")
        self._waiting += 1
        try:
            while member.is_draining:
                await self._changed.wait()
            self._stop_timer(member)
            member.leases, member.last_asked = member.leases + 1, time.monotonic()
            try:
                while not member.is_loaded:
                    await asyncio.shield(member.change or self._begin_loading(member, survey))
            except BaseException:
                self.release(member, None)
                raise
        finally:
            self._waiting -= 1

    def release(self, member: Member, keep_alive: float | None) -> None:
        """A `keep_alive` takes the place of the seconds for which the model has so far stayed when idle."""
        member.leases -= 1
        member.keep_alive = member.keep_alive if keep_alive is None else keep_alive
        self._start_timer(member)
        self._notify()

    async def unload(self, member: Member) -> None:
        """Free an idle model now, and a busy one when it has finished."""
        if member.leases:
            member.keep_alive = 0
        elif change := self._begin_unloading(member):
            await asyncio.wait([change])

    async def close(self) -> None:
        self._is_closed = True
        self._notify()
        while self._members:
            await asyncio.wait([change for each in [*self._members] if (change := self._begin_unloading(each))])

    def _begin_loading(self, member: Member, survey: Survey | None) -> asyncio.Task[None]:
        self._check_open()
        self._members.add(member)
        return self._begin(member, self._load(member, survey))

    def _begin_unloading(self, member: Member) -> asyncio.Task[None] | None:
        self._stop_timer(member)
        return self._begin(member, self._unload(member)) if member.is_loaded else member.change

    def _begin(self, member: Member, change: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await change
            finally:
                member.change = None
                if not member.is_loaded:
                    member.memory, member.keep_alive = 0, member.usual_keep_alive
                    self._members.discard(member)
                self._start_timer(member)
                self._notify()

        member.change = asyncio.create_task(run())
        member.change.add_done_callback(lambda task: task.cancelled() or task.exception())  # its waiters may have left
        return member.change

    async def _load(self, member: Member, survey: Survey | None) -> None:
        try:
            survey = survey or await member.survey()
            memory = self._grant(member, survey)
            if await self._make_room(member, memory):
                prepare(member.llm, memory, self._meter, survey.placement)
                await member.llm.start()
                member.loads, member.fault = member.loads + 1, None
        except Exception as error:
            member.note_fault(error, is_fatal=self._is_closed or (member.is_first and not member.loads))
            raise

    def _grant(self, member: Member, survey: Survey) -> int:
        budget = self.budget_after(survey)
        if survey.need.least > budget:
            raise ConfigError(
                f"{member.name} needs {format_size(survey.need.least)} of memory, and the server has "
                f"{format_size(budget)} for it. Allow more with --memory, or choose a lower precision with --quantize."
            )
        return survey.need.grant(budget) + self.spare * member.is_first

    async def _make_room(self, member: Member, memory: int) -> bool:
        """Return False, with nothing more evicted, if every request for it has gone."""
        assert self.budget is not None
        async with self._making_room:
            leaving: list[Member] = []
            try:
                while member.leases:
                    self._check_open()
                    holders = [each for each in self._members if each.memory]
                    residents = [policy.Resident(each.memory, not each.leases, each.last_asked) for each in holders]
                    chosen = [holders[index] for index in policy.victims(residents, memory, self.budget)]
                    if not (leaving := self._drain(chosen, leaving)):
                        member.memory = memory
                        return True
                    if not any(each.leases for each in leaving):
                        for each in leaving:
                            self._begin_unloading(each)
                    await self._changed.wait()
                return False
            finally:
                self._drain([], leaving)

    def _drain(self, chosen: list[Member], before: list[Member]) -> list[Member]:
        for each in {*chosen, *before}:
            each.is_draining = each in chosen
        if not set(before) <= set(chosen):
            self._notify()
        return chosen

    async def _unload(self, member: Member) -> None:
        await member.llm.close()
        if not self._is_closed:
            _collect()
            logger.info("Unloaded %s.", member.name)

    def _start_timer(self, member: Member) -> None:
        self._stop_timer(member)
        if member.is_loaded and not member.leases and member.keep_alive < math.inf:
            member.expires = time.time() + member.keep_alive
            member.timer = asyncio.get_running_loop().call_later(member.keep_alive, self._begin_unloading, member)

    def _stop_timer(self, member: Member) -> None:
        if member.timer is not None:
            member.timer.cancel()
        member.timer = member.expires = None

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnavailableError("The server is stopping.")


def _collect() -> None:
    """A model's parts refer to each other, and a server hides from the collector what it had made by its start."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    machine.return_freed_memory()
