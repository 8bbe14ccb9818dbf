"""Keeps a working pipeline under the driver, whatever happens to the nodes."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.head import links
from infercore.cluster.head.head import Head
from infercore.cluster.head.layout import Layout
from infercore.cluster.head.member import Member
from infercore.cluster.head.roster import waiting_for
from infercore.cluster.head.route import Route
from infercore.cluster.head.status import describe_nodes, describe_stages, missing_nodes
from infercore.cluster.head.upkeep import await_better
from infercore.cluster.wire.steps import MAX_PREFILL_CHUNK
from infercore.contract import ConfigError, InfercoreError, UnavailableError
from infercore.runtime.driver import Driver
from infercore.runtime.events import Events, counted
from infercore.runtime.pipeline import limits_of
from infercore.runtime.sequence import Sequence

logger = logging.getLogger(__name__)

RESURVEY_S = 10

_PEER_PATIENCE_S = 10
_OUTGROWN_CHECK_S = 0.5
_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.05, 2


class Supervisor:
    """Looks after one replica. The driver holds every answer's tokens, so a loss costs only a new route and a replay.

    Answers wait up to `recovery_timeout` for a node that they need. `label` begins its logs.
    """

    def __init__(self, head: Head, *, max_queue: int, recovery_timeout: float, label: str = "") -> None:
        self._head, self._max_queue, self._timeout, self._label = head, max_queue, recovery_timeout, label
        self._events = Events()
        self._driver: Driver | None = None
        self._route: Route | None = None
        self._loading: Layout | None = None
        self._lack = ""
        self._recoveries = 0
        self._epochs = count(1)
        self._tasks: list[asyncio.Task[None]] = []
        head.roster.report = self._note_member

    async def start(self) -> Driver:
        """Wait, for however long it takes, until the model can be served."""
        await self._head.roster.settle(0 if self._head.has_split else _PEER_PATIENCE_S)
        try:
            self._driver = driver = self._adopt(route := await self._establish(None))
        except InfercoreError as error:
            self._lack = str(error)
            raise
        self._tasks.append(asyncio.create_task(self._supervise(driver, route)))
        return driver

    async def close(self) -> None:
        await tasks.stop(self._tasks)
        if self._driver is not None:
            self._driver.pause()  # a step in flight on a frozen node would never come back
            await self._driver.close()

    @property
    def waiting_for(self) -> str | None:
        """Why requests are being refused, if they are."""
        if self._driver is not None and self._driver.refusal is None:
            return None
        if self._loading is not None:
            busy = (f" {member.name} is {member.activity}." for member in self._loading.members if member.activity)
            return f"The model is loading.{''.join(busy)}"
        return self._lack or waiting_for(self._head.roster.absent) or "Looking for nodes."

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self._driver.status() if self._driver else {"stages": [], "running": 0, "waiting": 0}
        if route := self._route:
            for stage, more in zip(status["stages"], describe_stages(route), strict=False):
                stage.update(more)
        layout = self._route.layout if self._route else self._loading
        return status | {
            "state": "serving" if self._route else "waiting" if self.waiting_for else "recovering",
            "waiting_for": self.waiting_for,
            "nodes": describe_nodes(self._head, layout.members if layout else []),
            "missing": missing_nodes(self._head),
            "recoveries": self._recoveries,
            "events": list(self._events),
        }

    def _note(self, kind: str, text: str, members: Iterable[Member] = ()) -> None:
        logger.log(logging.WARNING if kind in ("failure", "shortage") else logging.INFO, "%s%s", self._label, text)
        self._events.add(kind, text, [member.name for member in members])

    def _note_member(self, member: Member) -> None:
        """The loss of one that is serving is told as the pipeline's failure."""
        if member.fault is None:
            if self._driver is not None:
                self._events.add("join", f"{member.label} has joined.", [member.name])
        elif self._route is None or member not in self._route.layout.members:
            self._events.add("loss", f"{member.label} is out of the cluster. {member.fault}", [member.name])

    async def _supervise(self, driver: Driver, route: Route) -> None:
        try:
            while True:
                route = await self._replace(driver, route)
        except Exception:
            logger.exception("The cluster has failed.")
            self._route, self._lack = None, "The cluster has failed unexpectedly. The server's log has the details."
            driver.pause()
            driver.refuse(self._lack)

    async def _replace(self, driver: Driver, route: Route) -> Route:
        """Serve on `route` until it breaks or is bettered, and then put another in its place."""
        better = None
        try:
            better = await tasks.first_of(
                route.broken(), await_better(self._head, route.layout, driver.rest), self._roomier(driver, route.layout)
            )
        except NodeError as error:
            lost = [member for member in route.layout.members if member.fault]
            cause = " ".join(f"{member.label}: {member.fault}" for member in lost) or error
            affected = f", with {counted(driver.load, 'answer')} in it" * bool(driver.load)
            self._note("failure", f"The pipeline is broken{affected}. {cause}", lost)
        if better is not None and driver.load and not driver.outgrown:  # a request came in the last moment
            return route
        self._route, paused_at, failed_before = None, time.monotonic(), self._events.failed
        driver.pause()
        route.close()
        too_long = f"The cluster has not recovered within the limit of {self._timeout:g} s."
        deadline = asyncio.get_running_loop().call_later(self._timeout, driver.refuse, too_long)
        try:
            route = await self._establish(better)
        finally:
            deadline.cancel()
        self._adopt(route)
        if better is None:
            self._recoveries += 1
            failed = self._events.failed - failed_before
            too_late = f", too late for {counted(failed, 'answer')}" * bool(failed)
            self._note("recovery", f"Recovered after {time.monotonic() - paused_at:.1f} s{too_late}.")
        return route

    async def _roomier(self, driver: Driver, current: Layout) -> Layout:
        """Return a layout with room for answers that have outgrown this one. Until then they wait, or time out."""
        since: dict[Sequence, float] = {}
        while True:
            await asyncio.sleep(_OUTGROWN_CHECK_S)
            now = time.monotonic()
            if not (since := {each: since.get(each, now) for each in driver.outgrown}):
                continue
            with suppress(UnavailableError):
                layout = await self._head.planner.choose(live_tokens=self._live_tokens())
                is_roomy = layout.solution.problem.cache_tokens >= min(len(each.tokens) for each in since)
                if layout.stages != current.stages and (is_roomy or layout.is_split):
                    return layout
            reason = f"The answer has outgrown the {driver.limits.kv_tokens} tokens that the remaining nodes can hold."
            late = [each for each in driver.outgrown if now - since.get(each, now) >= self._timeout]
            driver.fail(late, UnavailableError(reason))

    async def _establish(self, layout: Layout | None) -> Route:
        head, failures = self._head, 0
        surveyed = time.monotonic()
        while True:
            head.roster.changed.clear()
            try:
                is_first = self._driver is None
                layout = layout or await head.planner.choose(
                    insist=is_first, is_idle=is_first, live_tokens=self._live_tokens()
                )
                self._loading, self._lack = layout, ""
                route = Route(layout, head.planner, next(self._epochs), head.vocab_size, self._take)
                with ExitStack() as undo:
                    undo.callback(route.close)
                    await tasks.first_of(route.broken(), route.open())
                    undo.pop_all()
                return route
            except UnavailableError as error:
                self._hold(str(error))
                with suppress(asyncio.TimeoutError):  # a link may heal, and a peer's reason may change
                    await asyncio.wait_for(head.roster.changed.wait(), links.RETRY_S / 10)
                if time.monotonic() - surveyed > RESURVEY_S:  # the user may have closed a program to make room
                    await asyncio.gather(*(member.resurvey() for member in head.members), return_exceptions=True)
                    surveyed = time.monotonic()
            except NodeError:
                if self._driver is None and head.local_fault is not None:  # as on one machine, that stops a start
                    raise head.local_fault from None
                await asyncio.sleep(min(failures * _BACK_OFF_S, _LONGEST_BACK_OFF_S))
                failures += 1
            finally:
                layout = self._loading = None

    def _hold(self, lack: str) -> None:
        """New requests are refused with what is missing, and the paused answers wait for it."""
        if lack != self._lack:
            self._note("shortage", lack)
        self._lack = lack
        if self._driver is not None:
            self._driver.hold(lack)

    def _take(self, sequence: Sequence) -> None:
        if self._driver is not None:
            self._driver.take(sequence)

    def _live_tokens(self) -> tuple[int, int]:
        """What the paused answers may come to need, and what they need now."""
        live = self._driver.waiting if self._driver else ()
        return max((each.max_length for each in live), default=0), max((len(each.tokens) for each in live), default=0)

    def _adopt(self, route: Route) -> Driver:
        model_config = self._head.model_config
        limits = limits_of(route.stages, model_config.max_context, model_config.max_sequences, self._max_queue)
        limits = replace(limits, prefill_chunk=min(max(limits.prefill_chunk, 1), MAX_PREFILL_CHUNK))
        context = min(model_config.max_context, limits.kv_tokens)
        if context < model_config.max_context:
            if self._head.context_is_set and self._driver is None:
                raise ConfigError(f"max_context is {model_config.max_context}, but the memory holds {context} tokens.")
            advice = "" if self._head.context_is_set else " Set --max-context to plan for more."
            logger.warning(
                "The memory holds a context of %d tokens, not %d.%s", context, model_config.max_context, advice
            )
        driver = self._driver or Driver(route, limits, self._events)
        driver.resume(route, limits)
        self._route = route
        self._note("layout", f"Layers {route.layout}, with a context of {context}.")
        return driver
