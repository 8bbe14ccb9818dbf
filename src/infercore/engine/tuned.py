"""The base class for engines that run a whole batch at once."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from infercore.contract import (
    Array,
    Batch,
    CacheLayout,
    CachePart,
    Capabilities,
    Costs,
    DeviceFigures,
    EngineError,
    InferenceEngine,
    Row,
    RowOutput,
    Sampler,
    SamplerSettings,
    Shard,
    StepResult,
    TokenLogprob,
)
from infercore.engine.config import EngineConfig
from infercore.engine.snapshots import Snapshots
from infercore.models import Checkpoint
from infercore.models.spec import fault_in_cuts
from infercore.sampling import NumpySampler

_Result = TypeVar("_Result")


class TunedEngine(InferenceEngine):
    """Derives `step` and the four methods from one batched `forward`, so that a backend has one model path.

    A subclass implements the five abstract methods below. Its plain methods block, and run one at a time
    on this engine's own thread. The base class tracks each sequence's length and checks every row against it.

    One whose `CacheLayout` has a `trimmable_length` also implements the three methods for snapshots. Its `copy_cache`
    and `move_cache` carry over the source's windows and state as they are, even if `length` is less than the source's.
    In that case `load_snapshot` follows. A row that starts at 0 starts with an empty state.

    Attributes:
        answers_drafts: Whether its own `answer` takes rows with drafts too.
    """

    answers_drafts = False

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.__thread = ThreadPoolExecutor(1, thread_name_prefix="infercore-engine")
        self.__loaded: tuple[Shard, Capabilities] | None = None
        self.__lengths: dict[str, int] = {}
        self.__snapshots = Snapshots(CacheLayout())

    @abstractmethod
    def prepare(self, shard: Shard) -> Capabilities:
        """Load the weights of `shard`. Called once."""

    @abstractmethod
    def forward(self, batch: Batch, wanted: Array) -> Array:
        """Run the rows, writing each one's cache from its `start` on. A new sequence starts at 0.

        The last shard returns float logits `[len(wanted), V]`, where `wanted` holds ascending indexes
        into the batch's `T` positions. The others return hidden states `[T, H]`. A model that pools has
        its final hidden states, `[len(wanted), H]`, in place of logits. What a group's follower returns is unused.
        """

    @abstractmethod
    def copy_cache(self, source: str, target: str, length: int) -> None:
        """Give the new sequence `target` the first `length` positions of `source`."""

    @abstractmethod
    def move_cache(self, source: str, target: str, length: int) -> None:
        """The same as `copy_cache`, but `source` ends."""

    @abstractmethod
    def drop_cache(self, sequence_id: str) -> None:
        """Free a sequence's cache. After a failed step it may have none."""

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        """Keep, under `name`, the windows and the recurrent state that a sequence has after `length` positions."""
        raise EngineError(f"{type(self).__name__} must override save_snapshot, since its cache cannot be cut anywhere.")

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        """Put a sequence's windows and state back to a snapshot of `length` positions. The snapshot stays."""
        raise EngineError(f"{type(self).__name__} must override load_snapshot, since its cache cannot be cut anywhere.")

    def drop_snapshot(self, name: str) -> None:
        """Free a snapshot. After a failed `save_snapshot` there may be none."""

    def read_cache(self, name: str, part: CachePart) -> Array:
        """What `export_cache` returns, for an engine with a `cache_format`. The sequence or snapshot has the part."""
        raise EngineError(f"{type(self).__name__} must override read_cache, since it has a cache_format.")

    def write_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        """What `import_cache` does. The sequence has the positions before the part."""
        raise EngineError(f"{type(self).__name__} must override write_cache, since it has a cache_format.")

    def answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        """Run the last shard and return one output for each row. This default samples `forward`'s logits on the host.

        An engine that samples on its device overrides it. `wanted` has, row after row, the positions of
        the row's targets, and then its last position if it has a sampler and that is not among them. A batch with
        drafts goes to this default, unless the engine `answers_drafts`.
        """
        logits = self.forward(batch, wanted)
        outputs = []
        for row, span in batch.spans():
            own, logits = logits[: row.logit_count], logits[row.logit_count :]
            try:
                if row.drafts:
                    outputs.append(_verified(row, batch.tokens[span][-row.drafts :].tolist(), own))
                else:
                    token = None if row.sampler is None else int(row.sampler.sample(own)[0])
                    outputs.append(RowOutput.from_logits(row, own, token))
            except EngineError as error:
                outputs.append(RowOutput(error=str(error)))
        return tuple(outputs)

    def unload(self) -> None:
        """Free whatever `prepare` took. It is called even if that failed."""

    def costs(self) -> Costs | None:
        """What `estimate` returns."""
        return None

    def probe_speed(self) -> float | None:
        """What `measure_speed` returns."""
        return None

    def probe_device(self) -> DeviceFigures | None:
        """What `measure_device` returns."""
        return None

    def check_inputs(self, batch: Batch) -> None:
        """Raise an EngineError unless the batch fits the checkpoint, for a device that would read out of bounds."""
        spec = self.checkpoint.spec
        reads_tokens = batch.hidden is None or spec.names.layer_embedding
        if reads_tokens and not 0 <= batch.tokens.min() <= batch.tokens.max() < spec.vocab_size:
            raise EngineError(f"Token ids must be from 0 to {spec.vocab_size - 1}.")
        shape = None if batch.shard.is_first_layer() else (len(batch.tokens), spec.hidden_size)
        if (given := None if batch.hidden is None else batch.hidden.shape) != shape:
            raise EngineError(f"{batch.shard} takes hidden states of the shape {shape}, not {given}.")

    def next_rows(self, batch: Batch) -> tuple[Row, ...]:
        """Return the rows of the next step if every sequence goes on, for an engine that runs ahead.

        There are none unless this stage has the whole model, and each row samples without steering.
        """
        following = []
        for row in batch.rows if batch.shard.is_first_layer() else ():
            end, sampler = row.start + row.length, row.sampler
            if sampler is None or sampler.is_steered or end >= self.config.max_context:
                return ()
            following.append(Row(row.sequence_id, end, 1, NumpySampler(sampler.settings, end + 1), (), row.logprobs))
        return tuple(following)

    @property
    def checkpoint(self) -> Checkpoint:
        if self.config.checkpoint is None:
            raise EngineError(f"{type(self).__name__} needs a checkpoint, and {self.config.model_id} has none.")
        return self.config.checkpoint

    async def estimate(self) -> Costs | None:
        return await self.__call(self.costs)

    async def load(self, shard: Shard) -> Capabilities:
        return await self.__call(self.__load, shard)

    async def step(self, batch: Batch) -> StepResult:
        return await self.__call(self.__step, batch)

    async def release(self, request_id: str) -> None:
        await self.__call(self.__drop, request_id)

    async def export_cache(self, name: str, part: CachePart) -> Array:
        return await self.__call(self.__export, name, part)

    async def import_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        await self.__call(self.__import, sequence_id, part, data, length)

    async def measure_speed(self) -> float | None:
        return await self.__call(self.probe_speed)

    async def measure_device(self) -> DeviceFigures | None:
        return await self.__call(self.probe_device)

    async def close(self) -> None:
        try:
            await self.__call(self.unload)
        finally:
            self.__thread.shutdown(wait=False)

    async def encode(self, shard: Shard, prompt: str) -> Array:
        return np.array(await self.checkpoint.tokenizer.encode(prompt), dtype=np.int64)

    async def decode(self, shard: Shard, tokens: Array) -> str:
        return await self.checkpoint.tokenizer.decode(np.ravel(tokens).tolist())

    async def sample(self, x: Array, sampler: Sampler | None = None) -> Array:
        checkpoint = self.config.checkpoint
        greedy = SamplerSettings(vocab_size=checkpoint.tokenizer.vocab_size if checkpoint else None)
        return (sampler or NumpySampler(greedy)).sample(x)

    async def infer_tensor(self, request_id: str, shard: Shard, input_data: Array) -> Array:
        return await self.__call(self.__infer, request_id, shard, input_data)

    def __call(self, function: Callable[..., _Result], *arguments: object) -> asyncio.Future[_Result]:
        return asyncio.get_running_loop().run_in_executor(self.__thread, function, *arguments)

    def __load(self, shard: Shard) -> Capabilities:
        if self.__loaded is None:
            spec = self.config.checkpoint and self.config.checkpoint.spec
            if spec and (fault := fault_in_cuts((shard.start_layer, shard.end_layer + 1), spec.joined_layers)):
                raise EngineError(fault)
            prepared = self.prepare(shard)
            if isinstance(prepared, Capabilities):  # anything else is for the runtime to report
                prepared = replace(prepared, steered_drafts=prepared.draft_cost is not None)
                self.__snapshots = Snapshots(prepared.cache)
            self.__loaded = shard, prepared
        loaded, capabilities = self.__loaded
        if shard != loaded:
            raise EngineError(f"This engine runs {loaded}. Make another for {shard}.")
        return capabilities

    def __infer(self, request_id: str, shard: Shard, data: Array) -> Array:
        self.__load(shard)
        first = shard.is_first_layer()
        if data.ndim != (2 if first else 3) or len(data) != 1:
            raise EngineError(f"{shard} takes {'ids (1, T)' if first else 'states (1, T, H)'}, not {data.shape}.")
        if not first and self.config.checkpoint and "layer_inputs" in self.checkpoint.spec.features:
            raise EngineError(f"{shard} also reads the token ids, which infer_tensor does not give it. Call step.")
        length = data.shape[1]
        rows = (Row(request_id, self.__lengths.get(request_id, 0), length),)
        batch = Batch(shard, rows, data[0]) if first else Batch(shard, rows, np.zeros(length, np.int64), data[0])
        return self.__checked(self.forward, batch, np.arange(length))[None]

    def __step(self, batch: Batch) -> StepResult:
        self.__load(batch.shard)
        if batch.forks or batch.releases:
            self.__fork_and_release(batch)
        if not batch.rows:
            return StepResult()
        if not batch.shard.is_last_layer():
            return StepResult(hidden=self.__checked(self.forward, batch, np.empty(0, np.int64)))
        if self.config.is_follower:
            self.__checked(self.forward, batch, _wanted(batch))
            return StepResult()
        if self.config.checkpoint is not None and self.config.checkpoint.spec.pools:
            return StepResult(outputs=_sums(batch, self.__checked(self.forward, batch, _pooled(batch))))
        is_own = self.answers_drafts or not any(row.drafts for row in batch.rows)
        answer = self.answer if is_own else partial(TunedEngine.answer, self)
        return StepResult(outputs=self.__checked(answer, batch, _wanted(batch)))

    def __checked(self, run: Callable[[Batch, Array], _Result], batch: Batch, wanted: Array) -> _Result:
        lengths = self.__lengths
        for row in batch.rows:
            if lengths.get(row.sequence_id) != row.start:
                self.__require(row.sequence_id, row.start)
            if row.start and self.config.is_encoder:
                raise EngineError(f"An encoder takes each sequence as one row, but a row starts at {row.start}.")
            if row.length < 1 or row.start + row.length > self.config.max_context:
                raise EngineError(
                    f"A row of {row.length} at {row.start} is outside a context of {self.config.max_context}."
                )
        for row in batch.rows:
            lengths[row.sequence_id] = row.start  # all that is still valid if the pass fails
        if self.__snapshots.are_needed:
            self.__restore_and_save(batch.rows)
        result = run(batch, wanted)
        for row in batch.rows:
            lengths[row.sequence_id] += row.length
        if self.__snapshots.are_needed:
            self.__snapshots.finish(batch.rows)
        return result

    def __restore_and_save(self, rows: tuple[Row, ...]) -> None:
        self.__snapshots.begin(rows)
        for row in rows:
            if row.restore is not None:
                self.load_snapshot(row.restore, row.sequence_id, row.start)
        for row in rows:  # only now, since a state that is going back may be larger than the scheduler counts
            if row.save is not None:
                self.save_snapshot(row.sequence_id, row.save, row.start)

    def __fork_and_release(self, batch: Batch) -> None:
        # Freeing first, and moving where possible, keeps the cache within what the scheduler counted.
        heirs = {fork.source: fork.target for fork in batch.forks}
        for sequence_id in batch.releases:
            if sequence_id not in heirs:
                self.__drop(sequence_id)
        for fork in batch.forks:
            self.__require(fork.source, max(fork.length, 1))
            if fork.target in self.__lengths:
                raise EngineError(f"Cannot fork into {fork.target}, which already has a cache.")
            self.__lengths[fork.target] = 0  # so that a release after a failed copy reaches the subclass
            self.__snapshots.fork(fork.source, fork.target)
            if fork.source in batch.releases and heirs[fork.source] == fork.target:
                self.move_cache(fork.source, fork.target, fork.length)
                del self.__lengths[fork.source]
                self.__snapshots.forget(fork.source)
            else:
                self.copy_cache(fork.source, fork.target, fork.length)
            self.__lengths[fork.target] = fork.length

    def __export(self, name: str, part: CachePart) -> Array:
        (self.__snapshots.require if part.is_state else self.__require)(name, part.end)
        return self.read_cache(name, part)

    def __import(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        self.__require(sequence_id, part.start)
        if not part.end <= length <= self.config.max_context:
            raise EngineError(f"{part} of {length} positions is outside a context of {self.config.max_context}.")
        self.__lengths[sequence_id] = part.start  # all that is still valid if it fails
        self.__snapshots.lose(sequence_id)
        self.write_cache(sequence_id, part, data, length)
        self.__lengths[sequence_id] = part.end
        if part.is_state:
            self.__snapshots.reach(sequence_id, part.end)

    def __require(self, sequence_id: str, length: int) -> None:
        cached = self.__lengths.get(sequence_id, 0)
        if not 0 <= length <= cached:
            raise EngineError(f"Sequence {sequence_id} has {cached} cached positions, but {length} are needed.")

    def __drop(self, sequence_id: str) -> None:
        if self.__snapshots.forget(sequence_id):
            self.drop_snapshot(sequence_id)
        if self.__lengths.pop(sequence_id, None) is not None:
            self.drop_cache(sequence_id)


def _wanted(batch: Batch) -> Array:
    if all(row.length == 1 and row.sampler is not None for row in batch.rows):
        return np.arange(len(batch.rows), dtype=np.int64)
    return np.array([index for row, span in batch.spans() for index in _wanted_positions(row, span)], np.int64)


def _wanted_positions(row: Row, span: slice) -> list[int]:
    positions = list(range(span.start, span.start + len(row.targets)))
    return [*positions, *range(span.stop - (row.logit_count - len(positions)), span.stop)]


def _pooled(batch: Batch) -> Array:
    ranges = ((row.pooled, span.start - row.start) for row, span in batch.spans())
    return np.concatenate([np.arange(own.start, own.stop) + offset for own, offset in ranges])


def _sums(batch: Batch, states: Array) -> tuple[RowOutput, ...]:
    pieces = np.split(states, np.cumsum([len(row.pooled) for row in batch.rows[:-1]], dtype=np.int64))
    return tuple(RowOutput(pooled=own.sum(0, np.float32) if len(own) else None) for own in pieces)


def _verified(row: Row, drafts: list[int], logits: Array) -> RowOutput:
    """Each token is the one that a step of its own would draw, so a draft can save time and change nothing."""
    assert row.sampler is not None
    given, tokens = row.sampler, list[int]()
    sampler = given if isinstance(given, NumpySampler) else NumpySampler(given.settings, given.position)
    for own in logits:
        tokens.append(sampler.sample(own).item())
        if tokens[-1:] != drafts[len(tokens) - 1 : len(tokens)]:
            break
        sampler = sampler.after(tokens[-1])
    reported = () if row.logprobs is None else zip(logits, tokens, strict=False)
    return RowOutput(tuple(tokens), tuple(TokenLogprob.from_logits(*pair, row.logprobs or 0) for pair in reported))
