"""Sampling on the device. It draws the token that the core's sampler would, and waits only for logit processors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infercore import EngineError, Sampler
from infercore.sampling import NumpySampler
from infercore_torch import controls
from infercore_torch.kernels import Kernels
from infercore_torch.paged.graphs import Step
from infercore_torch.paged.transfers import staged, upload

GRAPH_WORDS = 1 << 21
"""The most controls that a graph takes: for 256 rows, each with a mask and some thousands of penalised ids."""


class DeviceSampler:
    """Its graphs are apart from the forward passes', which are launched before the scheduler has the rows' masks."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self._controls: Tensor | None = None
        self._graphs: dict[int, tuple[int, Step]] = {}  # by the address of their logits, and with their count

    def capture(self, results: Sequence[Tensor], record: Callable[[Step], Step]) -> None:
        """Record a graph for each of the tensors in which other graphs leave their logits."""
        self._controls = torch.zeros(GRAPH_WORDS, dtype=torch.int32, device=self._device)
        for logits in results:
            step = partial(self._kernels.sample, logits, self._controls, len(logits))
            self._graphs[logits.data_ptr()] = len(logits), record(step)

    def draw(self, logits: Tensor, draws: Sequence[tuple[int, Sampler]]) -> tuple[Tensor, dict[int, str]]:
        """Draw with each sampler from its row. Return what `Kernels.sample` does, valid until the next call.

        The dict says why for draws that failed on the host.
        """
        own, hosted = list[tuple[int, NumpySampler]](), list[int]()
        for row, sampler in draws:
            if not isinstance(sampler, NumpySampler) or (sampler.steering is not None and sampler.steering.processors):
                hosted += [len(own)] * sampler.is_steered
                sampler = NumpySampler(sampler.settings, sampler.position)
            own.append((row, sampler))
        drawn = self.draw_all(logits, own)
        return drawn, self._redraw_on_host(drawn, logits, {index: draws[index] for index in hosted}) if hosted else {}

    def draw_all(self, logits: Tensor, draws: Sequence[tuple[int, NumpySampler]]) -> Tensor:
        """The same, for samplers with no logit processor."""
        count, replay = self._graphs.get(logits.data_ptr(), (len(draws), None))
        words = controls.encode(draws, count, logits.shape[1])
        if replay is None or self._controls is None or len(words) > GRAPH_WORDS:
            return self._kernels.sample(logits, upload(words, self._device), count)[: len(draws)]
        self._controls[: len(words)].copy_(staged(words, self._device), non_blocking=True)
        return replay()[: len(draws)]

    def _redraw_on_host(self, drawn: Tensor, logits: Tensor, draws: dict[int, tuple[int, Sampler]]) -> dict[int, str]:
        rows = upload(np.array([row for row, _ in draws.values()], np.int64), self._device)
        on_host, faults = logits.index_select(0, rows).float().cpu().numpy(), {}
        results = np.zeros((len(draws), 2), np.int32)
        for result, own, (index, (_, sampler)) in zip(results, on_host, draws.items(), strict=True):
            try:
                result[0] = sampler.sample(own).item()
            except EngineError as error:
                faults[index], result.view(np.float32)[1] = str(error), np.nan
        drawn.index_copy_(0, upload(np.array(list(draws), np.int64), self._device), upload(results, self._device))
        return faults
