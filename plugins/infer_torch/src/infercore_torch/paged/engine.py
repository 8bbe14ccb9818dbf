"""The tuned engine. While the host reads one decoding step's tokens, the GPU is already running the next."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infercore import Batch, EngineConfig, EngineError, RowOutput, SamplerSettings, Shard
from infercore.contract import Array
from infercore.sampling import NumpySampler
from infercore_torch.attentions import Attention
from infercore_torch.devices import is_out_of_memory
from infercore_torch.engine import TorchEngine
from infercore_torch.kernels import PAGE_SIZE, Kernels
from infercore_torch.matmul import Matmul
from infercore_torch.packing import Packed
from infercore_torch.paged.answers import Answers
from infercore_torch.paged.cache import PagedCache
from infercore_torch.paged.graphs import Recorder, batch_sizes
from infercore_torch.paged.pages import pages_for
from infercore_torch.paged.passes import Passes
from infercore_torch.paged.sampling import BYTES_PER_LOGIT, ROWS_AT_ONCE, draw
from infercore_torch.paged.transfers import upload
from infercore_torch.precision import Precision


@dataclass(frozen=True)
class _Guess:
    """A step that was launched before it was asked for. `inputs` has each sequence's index in it, and its token."""

    answers: Answers
    inputs: dict[str, tuple[int, int]]

    def find(self, batch: Batch) -> list[int] | None:
        """Return the index of each of the batch's rows in this step, if it has them all."""
        order = []
        for row, token in zip(batch.rows, batch.tokens.tolist(), strict=False):
            index, guessed = self.inputs.get(row.sequence_id, (0, None))
            if guessed != token or self.answers.rows[index] != row:
                return None
            order.append(index)
        return order


class PagedEngine(TorchEngine):
    """An engine that has the whole model guesses that a decoding step is followed by the same rows, one position on.

    A token is a pure function of its logits, settings and position, so a right guess is that step. A wrong one has
    only written past the end of each cache. The scheduler need not know.
    """

    _cache: PagedCache
    _passes: Passes

    def __init__(
        self,
        config: EngineConfig,
        device: torch.device,
        precision: Precision,
        kernels: Kernels,
        recorder: Callable[[torch.device], Recorder] | None,
    ) -> None:
        super().__init__(config, device, precision, kernels)
        self._recorder = None if self.spec.mlp.experts else recorder
        self._guess: _Guess | None = None
        self._table_shape = config.max_sequences + 1, pages_for(config.max_context)
        # Each sequence may end inside a page, with a guess one position further. One more is for padding.
        self._spare_pages = config.max_sequences + 1

    def packed_matmul(self, matrix: Packed) -> Matmul:
        return partial(self.kernels.multiply, matrix)

    def reserved_bytes(self, bytes_per_token: int) -> int:
        sequences, vocabulary = self.config.max_sequences, self.spec.vocab_size
        sampling = min(sequences, ROWS_AT_ONCE) * vocabulary * BYTES_PER_LOGIT
        graphs = sum(batch_sizes(sequences)) * vocabulary * self.precision.dtype.itemsize
        table = 4 * self._table_shape[0] * self._table_shape[1]
        return sampling + graphs + table + (self._spare_pages + 1) * PAGE_SIZE * bytes_per_token

    def start(self, shard: Shard, kv_tokens: int, attentions: list[Attention]) -> None:
        pages = pages_for(kv_tokens) + self._spare_pages
        self._cache = PagedCache(attentions, pages, self._table_shape, self.kernels, self.cache_dtype, self.device)
        self._passes = Passes(self.spec, self.decoder, self._cache)
        try:
            if self._recorder is not None:
                self._passes.capture(batch_sizes(self.config.max_sequences), self._recorder(self.device).record)
            if self.device.type == "cuda":
                self._warm_up(shard)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise EngineError(
                f"The tuned CUDA path failed to start ({type(error).__name__}: {error}). "
                "Try --engine-option graphs=off, and then kernels=torch."
            ) from error

    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        self._guess = None
        return self._passes.run(batch.rows, batch.tokens, batch.hidden, wanted)

    def answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        self.check_inputs(batch)
        return self.guarded(self._answer, batch, wanted)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._cache.pages.share(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._forget(source)
        self._cache.pages.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self._forget(sequence_id)
        self._cache.pages.drop(sequence_id)

    def unload(self) -> None:
        if self.device.type == "cuda":
            with suppress(RuntimeError):
                torch.cuda.synchronize(self.device)  # a guess may still be running in a graph
        self._guess = None
        for name in ("_passes", "_cache"):
            vars(self).pop(name, None)
        super().unload()

    def _answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        guess, self._guess = self._guess, None
        if guess is not None and (order := guess.find(batch)) is not None:
            answers = guess.answers
        else:
            answers = Answers(batch.rows, self.compute(batch, wanted), self.kernels)
            order = list(range(len(batch.rows)))
        following = self._launch_next(batch, answers, order)
        every = answers.read()
        outputs = tuple(every[index] for index in order)
        if following is not None:
            inputs = {row.sequence_id: (i, outputs[i].tokens[0]) for i, row in enumerate(batch.rows)}
            self._guess = _Guess(following, inputs)
        return outputs

    def _launch_next(self, batch: Batch, answers: Answers, order: list[int]) -> Answers | None:
        if len(batch.tokens) > len(batch.rows) or not (rows := self.next_rows(batch)):
            return None

        def launch() -> Answers:
            tokens = answers.tokens
            if order != list(range(len(tokens))):
                tokens = tokens.index_select(0, upload(np.array(order, np.int64), self.device))
            return Answers(rows, self._passes.run(rows, tokens, None, np.arange(len(rows))), self.kernels)

        try:
            return self.guarded(launch)
        except EngineError:  # there is no room for a guess, and the step that was asked for does not need one
            return None

    def _forget(self, sequence_id: str) -> None:
        if self._guess is not None:
            self._guess.inputs.pop(sequence_id, None)

    def _warm_up(self, shard: Shard) -> None:
        for length in (self.prefill_chunk, 256, 32, 2):  # each takes other kernels
            self._passes.warm_up(length)
        if shard.is_last_layer():
            settings = SamplerSettings(temperature=1, top_p=0.5, vocab_size=self.spec.vocab_size - 1)
            logits = torch.zeros(1, self.spec.vocab_size, dtype=self.precision.dtype, device=self.device)
            draw(logits, [NumpySampler(settings)], self.kernels)
        torch.cuda.synchronize(self.device)
