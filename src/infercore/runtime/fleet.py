"""Several pipelines of one model, behind one door."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from infercore.contract import OverloadedError, UnavailableError
from infercore.runtime.dispatch import cheapest
from infercore.runtime.driver import Driver
from infercore.runtime.scheduler import check_room
from infercore.runtime.sequence import Sequence


class Fleet:
    """Has a driver for each replica that has ever served. One machine is a fleet of one.

    An answer moves to another replica as it would be pre-empted: its tokens are queued there, and replayed.

    Attributes:
        moves: How many answers have changed replica.
    """

    def __init__(self) -> None:
        self.drivers: list[Driver] = []
        self.moves = self._reserved = 0
        self._held: set[Sequence] = set()
        self._prepare: Callable[[Driver], None] = lambda _: None

    @property
    def refusal(self) -> str | None:
        """Why requests are being refused, which is only when every replica refuses them."""
        return None if self._willing else self.drivers[0].refusal

    @property
    def load(self) -> int:
        """How many sequences are running or waiting, on all replicas."""
        return sum([driver.load for driver in self.drivers])

    @property
    def usable(self) -> list[Driver]:
        """Those that a new answer may go to, or if there are none, all."""
        return self._serving or self._willing or self.drivers

    def add(self, driver: Driver) -> None:
        self._prepare(driver)
        self.drivers.append(driver)
        driver.watch(self._rescue)
        self._rescue()

    def prepare_each(self, prepare: Callable[[Driver], None]) -> None:
        """Apply `prepare` to every driver, and to those that come later."""
        self._prepare = prepare
        for driver in self.drivers:
            prepare(driver)

    def check_room(self, count: int) -> None:
        usable = self.usable
        if (room := sum(each.room for each in usable)) < count <= sum(each.room for each in self.drivers):
            raise OverloadedError(f"While replicas are away, the queue holds only {room} answers. Try again soon.")
        outside = self._reserved + sum([sequence.finished for sequence in self._held])
        check_room(count, sum(each.load for each in usable) + outside, room)

    @contextmanager
    def reserved(self, count: int) -> Iterator[None]:
        """Take places in the queue for a request that is still being read, or refuse it before that work is done."""
        self.check_room(count)
        self._reserved += count
        try:
            yield
        finally:
            self._reserved -= count

    @contextmanager
    def holding(self, sequences: list[Sequence]) -> Iterator[None]:
        """Count these against the queue even once they have finished."""
        self._held.update(sequences)
        try:
            yield
        finally:
            self._held.difference_update(sequences)

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue all of a request's sequences, or none."""
        if self.refusal is None:
            self.check_room(len(sequences))
        self.carry_on(sequences)

    def carry_on(self, sequences: list[Sequence]) -> None:
        """Queue further sequences of a request that was accepted. A full queue does not cut it short."""
        if (refusal := self.refusal) is not None:
            raise UnavailableError(refusal)
        for sequence in sequences:
            _give(sequence, self.usable)

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        for driver in self.drivers:
            if sequence.finished or sequence in driver or len(self.drivers) == 1:
                return driver.stop(sequence, keep_cache=keep_cache)
        return None

    def evict(self, sequence: Sequence) -> None:
        """Free a finished sequence's cache, if any replica still keeps it."""
        for driver in self.drivers:
            driver.evict(sequence)

    @property
    def _willing(self) -> list[Driver]:
        return [driver for driver in self.drivers if driver.refusal is None]

    @property
    def _serving(self) -> list[Driver]:
        return [driver for driver in self._willing if not driver.is_paused]

    def _rescue(self) -> None:
        """A paused replica's answers go to one that serves. Those about to be failed go to any that may yet serve."""
        for driver in self.drivers:
            before = self.moves
            for sequence in driver.waiting if driver.is_paused else driver.outgrown:
                havens = [each for each in self._serving if each.limits.kv_tokens > len(sequence.tokens)]
                if havens := havens or [each for each in self.drivers if driver.gives_up and not each.gives_up]:
                    driver.withdraw(sequence)
                    _give(sequence, havens)
                    self.moves += 1
            driver.events.add_moved(self.moves - before)


def _give(sequence: Sequence, drivers: list[Driver]) -> None:
    """One replica at a time is left to fall idle, if it wants to and the others have room."""
    resting = next((driver for driver in drivers if driver.wants_rest), None)
    others = [driver for driver in drivers if driver is not resting]
    if any(driver.load < driver.room for driver in others):
        drivers = others
    drivers[cheapest(drivers, sequence)].take(sequence)
