"""A member's stage. The leader passes each batch on to its followers, and all then run it together."""

import asyncio
from dataclasses import dataclass, replace

from infercore.cluster.group.mesh import Mesh
from infercore.cluster.step import Step
from infercore.cluster.wire import steps
from infercore.contract import Batch, Row, StepResult, UnavailableError
from infercore.runtime.stage import Stage
from infercore.sampling import NumpySampler

_HANG_UP_S = 0.1  # an engine's own links may show a member's death before the mesh does


@dataclass(frozen=True, kw_only=True)
class LeaderStage(Stage):
    mesh: Mesh

    async def step(self, batch: Batch, vocab_size: int) -> StepResult:
        self.mesh.culprit = None
        rows = tuple(map(_unsteered, batch.rows))
        self._post(Step(0, 0, rows, batch.tokens, batch.hidden, batch.forks, batch.releases))
        try:
            return await super().step(batch, vocab_size)
        except UnavailableError as error:
            await _leave(self.mesh, error)
            raise

    async def release(self, releases: tuple[str, ...]) -> None:
        """After a failed step, this also lets the followers go."""
        self._post(Step(0, 0, releases=releases))
        await super().release(releases)

    def _post(self, step: Step) -> None:
        self.mesh.post_step(steps.encode(step, self.mesh.names[0]).SerializeToString())


async def follow(stage: Stage, mesh: Mesh, step: Step) -> None:
    """Take part in one of the leader's steps."""
    try:
        if step.error is None:
            await stage.engine.step(Batch(stage.shard, step.rows, step.tokens, step.hidden, step.forks, step.releases))
            return
        mesh.post_failure(step.error)
    except UnavailableError as error:
        await _leave(mesh, error)
    except Exception as error:
        mesh.post_failure(str(error) or type(error).__name__)
    await stage.release(step.releases)


async def _leave(mesh: Mesh, error: UnavailableError) -> None:
    if not mesh.is_broken:
        await asyncio.sleep(_HANG_UP_S)
        mesh.leave(str(error))


def _unsteered(row: Row) -> Row:
    """A follower never samples, and need not have the logit processors."""
    if row.sampler is None or not row.sampler.is_steered:
        return row
    return replace(row, sampler=NumpySampler(row.sampler.settings, row.sampler.position))
