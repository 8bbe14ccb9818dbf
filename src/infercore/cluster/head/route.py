"""The pipeline of one layout: from the head node, through each stage in turn, and back."""

import asyncio
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError
from infercore.cluster.head.layout import Layout
from infercore.cluster.head.local import Local
from infercore.cluster.head.member import Member
from infercore.cluster.head.planner import Planner
from infercore.cluster.head.remote import Remote
from infercore.cluster.head.wiring import open_planned
from infercore.cluster.step import Step, Tally
from infercore.contract import EngineError, Row, RowOutput, SamplerSettings
from infercore.runtime.plan import Plan
from infercore.runtime.sequence import Sequence
from infercore.runtime.stage import StageInfo, checked_outputs

# Pings show a dead process, but not an engine that hangs in a live one. That shows as a step which is overdue.
STALL_S = 120
_STALL_FACTOR = 10  # of the time that the step's tokens would take one by one, if that is longer
_CHECK_EVERY_S = 1
# Bad requests fail too. So after this many failures in a row, it is a canary that tells whether an engine is broken.
_FAILURES_IN_A_ROW = 5
_CANARY = "canary-"


@dataclass(frozen=True)
class _Flight:
    number: int
    plan: Plan
    outcome: "asyncio.Future[Step]"


class Route:
    """It is never mended. Once it is broken, its steps in flight never return, and the head node makes another.

    `submit` queues a sequence of its own with the scheduler.

    Attributes:
        tallies: Each stage's, as of the last step that came back.
    """

    def __init__(
        self, layout: Layout, planner: Planner, epoch: int, vocab_size: int, submit: Callable[[Sequence], None]
    ) -> None:
        self._submit = submit
        self.layout = layout
        self.stages: list[StageInfo] = []
        self.tallies = (Tally(),) * len(layout.stages)
        self._members, self._leaders = layout.members, layout.leaders
        self._links, self._group_links = planner.links, planner.group_links
        self._epoch, self._vocab_size = epoch, vocab_size
        self._flights: deque[_Flight] = deque()
        self._sent = self.steps = self._failures = 0
        self._cut: asyncio.Queue[Member] = asyncio.Queue()

    @property
    def busy_seconds(self) -> list[float]:
        return [tally.busy_seconds for tally in self.tallies]

    async def open(self) -> None:
        """Load every stage, and wire them together."""
        self.stages = await tasks.all_of(
            open_planned(stage, self._epoch, self._group_links, self) for stage in self.layout.stages
        )
        await tasks.all_of(map(self._connect, self._leaders, [*self._leaders[1:], None]))

    def close(self) -> None:
        """Have the members of its groups let go of each other."""
        for stage in self.layout.stages:
            for member in stage.members if stage.is_group else ():
                member.disband(self._epoch)

    async def broken(self) -> NoReturn:
        """Raise a NodeError as soon as a member or a link fails."""
        await tasks.first_of(*(member.ended() for member in self._members), self._any_cut(), self._watch())

    async def run(self, plan: Plan) -> tuple[RowOutput, ...]:
        self._sent += 1
        self._flights.append(flight := _Flight(self._sent, plan, asyncio.Future()))
        tokens = np.array(plan.tokens, np.int64)
        self._leaders[0].send(Step(self._epoch, flight.number, plan.rows, tokens, None, plan.forks, plan.releases))
        step = await flight.outcome
        self.steps += bool(plan.rows)
        if step.error is not None:
            raise EngineError(step.error)
        return step.outputs

    def deliver(self, step: Step) -> None:
        if step.epoch != self._epoch or any(member.fault for member in self._members):
            return
        if not self._flights or self._flights[0].number != step.number:
            self._leaders[-1].end(NodeError(f"It returned step {step.number} out of turn."))
            return
        if step.is_fatal:  # as if its machine had gone, so the answers are replayed and not failed
            self._culprit(step).end(LinkError(step.error))
            return
        if len(step.tallies) == len(self.tallies):
            self.tallies = step.tallies
        flight = self._flights.popleft()
        step = self._checked(step, flight.plan.rows)
        if not flight.outcome.done():
            flight.outcome.set_result(step)
        if flight.plan.rows:
            self._judge(step, flight.plan.rows)

    def link_lost(self, sender: Member, epoch: int) -> None:
        if epoch == self._epoch:
            self._cut.put_nowait(sender)

    def _checked(self, step: Step, rows: tuple[Row, ...]) -> Step:
        if step.error is not None:
            return step
        source = f"On {self.layout.stages[-1].name}"
        try:
            return replace(step, outputs=checked_outputs(rows, step.outputs, self._vocab_size, source))
        except EngineError as error:
            return step.failed(f"{source}: {error}")

    def _judge(self, step: Step, rows: tuple[Row, ...]) -> None:
        """Drop a node only for failing the canary: a plain prompt of one token, which travels alone."""
        if step.error is None and any(output.error is None for output in step.outputs):
            if any(output.tokens or output.scores for output in step.outputs):  # a prompt's chunk proves nothing
                self._failures = 0
        elif rows[0].sequence_id.startswith(_CANARY):
            culprit = self._leaders[-1] if step.error is None else self._culprit(step)
            culprit.end(NodeError(f"It fails even a plain step. {step.error or step.outputs[0].error}"))
        else:
            self._failures += 1
            if self._failures % _FAILURES_IN_A_ROW == 0:
                self._submit(_canary(self._vocab_size))

    def _culprit(self, step: Step) -> Member:
        members = self.layout.stages[min(step.failed_at, len(self._leaders) - 1)].members
        return members[min(step.failed_rank, len(members) - 1)]

    async def _connect(self, member: Member, following: Member | None) -> None:
        if isinstance(member, Local):
            await member.connect(self._epoch, self.deliver if following is None else following.send)
        elif isinstance(member, Remote):
            onward = (
                (following, self._links.address(member, following) or "") if isinstance(following, Remote) else None
            )
            await member.connect(self._epoch, self, onward)

    async def _any_cut(self) -> NoReturn:
        """A node may see its neighbour die before the head node does. So the link is blamed only if all ends answer."""
        sender = await self._cut.get()
        self._links.forget(sender)
        index, stage = next(each for each in enumerate(self.layout.stages) if sender in each[1].members)
        if stage.is_group:
            self._group_links.forget(*stage.members)
        following = self._leaders[index + 1 : index + 2] if sender is stage.members[0] else []
        ends = [member for member in (*stage.members, *following) if member is not sender]
        await tasks.all_of(member.finished() for member in (sender, *ends))
        others = " or ".join(member.label for member in ends)
        raise LinkError(f"{sender.label} lost its link to {others}, though each still answers the head node.")

    async def _watch(self) -> NoReturn:
        """Count checks, not the clock, so that a pause of this process is blamed on no stage."""
        seen = waited = 0
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            if self._flights:
                oldest = self._flights[0]
                seen, waited = oldest.number, waited + _CHECK_EVERY_S if oldest.number == seen else 0
                if waited > max(STALL_S, _STALL_FACTOR * len(oldest.plan.tokens) * self.layout.token_seconds):
                    await self._blame(oldest.number, waited)

    async def _blame(self, number: int, waited: int) -> None:
        finished = await tasks.all_of(member.finished() for member in self._members)
        if self._flights and self._flights[0].number == number:
            stuck = (member for member, last in zip(self._members, finished, strict=True) if last < number)
            next(stuck, self._leaders[-1]).end(NodeError(f"It has not finished a step in {waited} s."))


def _canary(vocab_size: int) -> Sequence:
    """Its token is from the middle of the vocabulary, since those that were never trained are at the ends."""
    return Sequence(
        id=f"{_CANARY}{uuid.uuid4().hex}",
        tokens=[vocab_size // 2],
        max_length=2,
        settings=SamplerSettings(vocab_size=vocab_size),
        notify=lambda _: None,
        isolated_until=1,
    )
