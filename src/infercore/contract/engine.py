"""The class that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from functools import cached_property

import numpy as np

from infercore.contract.arrays import Array
from infercore.contract.batch import Batch, Row, RowOutput, StepResult
from infercore.contract.cache import CachePart
from infercore.contract.capabilities import Capabilities, DeviceFigures
from infercore.contract.costs import Costs
from infercore.contract.errors import EngineError
from infercore.contract.sampler import Sampler
from infercore.contract.shard import Shard
from infercore.contract.whole import WholeRequest


class InferenceEngine(ABC):
    """Runs one shard of a model. The four abstract methods are enough to work everywhere.

    The runtime calls `load` once, then `step` one batch at a time, then `close`. It does so on its
    event loop, so anything slow belongs on another thread.

    An engine whose server is away raises UnavailableError. The runtime then counts every cache as lost,
    answers 503, and sends batches with no rows until one succeeds.
    """

    @abstractmethod
    async def encode(self, shard: Shard, prompt: str) -> Array:
        """Return the prompt's token ids, integers `(T,)`."""

    @abstractmethod
    async def infer_tensor(self, request_id: str, shard: Shard, input_data: Array) -> Array:
        """Run the shard on new positions, and append them to the cache of `request_id`.

        Takes ids `(1, T)` on the first shard, and hidden states `(1, T, H)` on the others.
        Returns logits `(1, T, V)` on the last shard, and hidden states `(1, T, H)` on the others.
        """

    @abstractmethod
    async def sample(self, x: Array, sampler: Sampler | None = None) -> Array:
        """Take logits `(1, T, V)` and return the id after the last position, `(1,)`. No sampler means greedy."""

    @abstractmethod
    async def decode(self, shard: Shard, tokens: Array) -> str:
        """Return the text of the ids `(T,)`."""

    async def estimate(self) -> Costs | None:
        """Say what the model would take here, on an engine that is never loaded. None leaves a cluster to guess."""
        return None

    async def load(self, shard: Shard) -> Capabilities:
        """Get ready to run `shard`, and say what this engine can do."""
        return Capabilities()

    async def release(self, request_id: str) -> None:  # noqa: B027
        """Free the cache of `request_id`, if there is one."""

    async def export_cache(self, name: str, part: CachePart) -> Array:
        """Return a uint8 `[N]` copy of a sequence's positions or a snapshot's state. It is called between steps."""
        raise EngineError(f"{type(self).__name__} must override export_cache, since it has a cache_format.")

    async def import_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        """Append an exported part to a sequence, which is new if the part starts at 0. It is called between steps.

        The parts of a prefix of `length` positions come in order, with any state last. A row at `length` follows.
        """
        raise EngineError(f"{type(self).__name__} must override import_cache, since it has a cache_format.")

    async def measure_speed(self) -> float | None:
        """Time its own kernels without loading the model, and return the bytes of weights that they read in a second.

        A cluster is planned by it, where `Costs.bandwidth` is None. With None here too, a plain read is timed.
        """
        return None

    async def measure_device(self) -> DeviceFigures | None:
        """Measure the loaded engine's device while it is idle, for benchmarks. None means that it is the host."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Free the weights and everything else."""

    def generate(self, request: WholeRequest) -> AsyncGenerator[RowOutput, None]:
        """Yield an answer's new tokens as they come, if `Capabilities.generates` is set. Several may run at once."""
        raise EngineError(f"{type(self).__name__} must override generate to generate by itself.")

    async def step(self, batch: Batch) -> StepResult:
        """Run one batch. This default takes the rows one by one through `infer_tensor` and `sample`."""
        if batch.forks:
            raise EngineError(f"{type(self).__name__} must override step to fork a sequence.")
        for sequence_id in batch.releases:
            if self.__lengths.pop(sequence_id, None) is not None:
                await self.release(sequence_id)
        inputs = batch.tokens if batch.hidden is None else batch.hidden
        hidden, outputs = [], []
        for row, span in batch.spans():
            result = await self.__infer(row, batch.shard, inputs[None, span])
            if batch.shard.is_last_layer():
                outputs.append(await self.__answer(row, result))
            else:
                hidden.append(result[0].copy())  # the engine may reuse its buffer for the next row
        return StepResult(np.concatenate(hidden) if hidden else None, tuple(outputs))

    @cached_property
    def __lengths(self) -> dict[str, int]:
        # Made on first use, so that a subclass need not call this class's __init__.
        return {}

    async def __answer(self, row: Row, logits: Array) -> RowOutput:
        try:
            token = None if row.sampler is None else np.ravel(await self.sample(logits[:, -1:], row.sampler))[0]
        except EngineError as error:
            return RowOutput(error=str(error))
        return RowOutput.from_logits(row, logits[0], None if token is None else int(token))

    async def __infer(self, row: Row, shard: Shard, inputs: Array) -> Array:
        cached = self.__lengths.setdefault(row.sequence_id, 0)
        if row.start != cached:
            raise EngineError(
                f"Sequence {row.sequence_id} has {cached} cached positions, but a row starts at {row.start}."
            )
        result = np.asarray(await self.infer_tensor(row.sequence_id, shard, inputs))
        self.__lengths[row.sequence_id] = cached + row.length
        # Logits may cover only the last position, unless scores are wanted. The rest is for a model without logits.
        positions = (row.length, 1) if shard.is_last_layer() and not row.targets else (row.length,)
        if not (result.ndim >= 3 and result.shape[1] in positions) and result.shape != (1, row.length):
            raise EngineError(f"infer_tensor returned the shape {result.shape}, where (1, {row.length}, ...) was due.")
        return result
