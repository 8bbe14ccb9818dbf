"""The collective of a group: a socket from each member to every other, used on the engine's own thread."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from infercore.cluster.errors import plain
from infercore.cluster.group.frames import Frame, FramedSocket, Kind, framed
from infercore.contract import EngineError, Group, UnavailableError

_SPIN_S = 0.003  # a thread that sleeps takes longer to wake than most exchanges take
_BROKEN = "The group has lost a link."


class Mesh:
    """A `Collective`, which also carries the leader's steps. It is never mended.

    Every frame has the number of its step, so the members fall back into line after a step fails. A follower that
    fails says so. The leader's next step says it for the leader, and frames of earlier steps are dropped.

    Attributes:
        names: Of the members, by rank.
        culprit: The other member that made the last step with rows fail, if one did.
        is_waiting: Whether it is being held up by another member.
        fault: Why this member left the group, if its own engine was the cause.
    """

    def __init__(
        self, rank: int, shares: Sequence[int], names: Sequence[str], sockets: Mapping[int, socket.socket]
    ) -> None:
        self.group, self.names = Group(rank, tuple(shares), self), names
        self.culprit: int | None = None
        self.is_waiting = self.is_broken = False
        self.fault: str | None = None
        self._links = {other: FramedSocket(each) for other, each in sorted(sockets.items())}
        self._rank, self._step = rank, 0
        self._callbacks: list[Callable[[], object]] = []
        self._in_use, self._breaking = threading.RLock(), threading.Lock()

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        self._trade(parts[self._rank], self._links, {other: parts[other] for other in self._links})

    def gather(self, parts: Sequence[memoryview]) -> None:
        if self._rank:
            self._trade(parts[self._rank], [0], {})
        else:
            self._trade(b"", (), {other: parts[other] for other in self._links})

    def broadcast(self, data: memoryview) -> None:
        if self._rank:
            self._trade(b"", (), {0: data})
        else:
            self._trade(data, self._links, {})

    def on_break(self, callback: Callable[[], object]) -> None:
        with self._breaking:
            self._callbacks.append(callback)
            is_late = self.is_broken
        if is_late:
            callback()

    def post_step(self, message: bytes) -> None:
        """On the leader, begin a step. It never waits: what does not go at once goes with the next exchange."""
        self._step += 1
        self._post(Kind.STEP, message)

    def next_step(self) -> bytes:
        """On a follower, wait for the leader to begin a step."""
        with self._in_use:
            while (frame := self._pump([0], flushes=False)[0]).kind != Kind.STEP:
                self._links[0].pop()
            self._links[0].pop()
        self._step, self.culprit = frame.step, None
        return bytes(frame.data)

    def post_failure(self, error: str) -> None:
        """On a follower, tell the others not to wait for it in this step."""
        if self.culprit is None:
            self._post(Kind.FAILURE, error.encode(errors="replace"))

    def leave(self, fault: str) -> None:
        """Break the group for a failure that it cannot get over. It is no `fault` if another has hung up first."""
        with self._in_use:
            try:
                for link in () if self.is_broken else self._links.values():
                    while link.peek():
                        link.pop()
                self.fault = None if self.is_broken else fault
            except OSError:
                pass
            self.close()

    def close(self) -> None:
        """Any thread may call it. A call that is waiting, here or on another member, then raises."""
        with self._breaking:
            if self.is_broken:
                return
            self.is_broken = True
            for link in self._links.values():
                link.shut_down()
        for callback in self._callbacks:
            callback()
        with self._in_use:
            for link in self._links.values():
                link.close()

    def _post(self, kind: Kind, data: bytes) -> None:
        frame = framed(kind, self._step, data)
        with self._in_use, suppress(UnavailableError):  # `on_break` has told of it
            for link in self._links.values():
                link.outbox.append(frame)
            self._pump((), flushes=False)

    def _trade(self, own: bytes | memoryview, receivers: Iterable[int], wanted: Mapping[int, memoryview]) -> None:
        frame = framed(Kind.PART, self._step, own)
        with self._in_use:
            for other in receivers:
                self._links[other].outbox.append(frame)
            for other, got in self._pump(wanted, flushes=True).items():
                if len(got.data) != len(wanted[other]):
                    self.culprit = other
                    raise EngineError(f"{self.names[other]} sent {len(got.data)} bytes, not {len(wanted[other])}.")
                wanted[other][:] = got.data
                self._links[other].pop()

    def _pump(self, senders: Iterable[int], *, flushes: bool) -> dict[int, Frame]:
        """Return the next frame of each sender. It `flushes` in an exchange, where that must be a part of this step.

        It reads while it writes, or two members with much to say would each wait for the other to listen.
        """
        frames: dict[int, Frame] = {}
        try:
            while not self.is_broken:
                due = {link.descriptor: select.POLLOUT for link in self._links.values() if not link.flush()}
                is_done = not (due and flushes)
                for other in senders:
                    if frame := self._part_from(other) if flushes else self._links[other].peek():
                        frames[other] = frame
                    else:
                        descriptor, is_done = self._links[other].descriptor, False
                        due[descriptor] = due.get(descriptor, 0) | select.POLLIN
                if is_done:
                    return frames
                self._wait(due)
        except OSError:
            self.close()
        raise UnavailableError(_BROKEN)

    def _part_from(self, other: int) -> Frame | None:
        link = self._links[other]
        while (frame := link.peek()) and frame.step < self._step:
            link.pop()
        if frame is None or (frame.kind == Kind.PART and frame.step == self._step):
            return frame
        self.culprit = other
        reason = plain(frame.data.decode(errors="replace")) if frame.kind == Kind.FAILURE else "It gave up the step."
        raise EngineError(f"On {self.names[other]}: {reason}")

    def _wait(self, due: Mapping[int, int]) -> None:
        poll, until = select.poll(), time.perf_counter() + _SPIN_S
        for descriptor, events in due.items():
            poll.register(descriptor, events)
        self.is_waiting = True
        while not poll.poll(0 if time.perf_counter() < until else None):
            os.sched_yield()
        self.is_waiting = False
