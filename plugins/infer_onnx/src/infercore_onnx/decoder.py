"""Runs rows through the graph, with the cache bound in place."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnxruntime

from infercore import Row
from infercore.contract import Array
from infercore.models import Rotary
from infercore_onnx.cache import KVCache

_BINDINGS_KEPT = 64


class Decoder:
    """One call takes any number of one-position rows, or one longer row: the attention kernel allows no more."""

    def __init__(self, session: onnxruntime.InferenceSession, cache: KVCache, rotary: Rotary | None) -> None:
        self._session = session
        self._cache = cache
        self._rotary = rotary
        self._generation = -1
        self._tables: dict[str, Array] = {}
        self._bindings: dict[range, onnxruntime.IOBinding] = {}

    def run(self, rows: Sequence[Row], hidden: Array, wanted: Array | None) -> Array:
        """Take the rows' states `[T, H]`. Return the logits at `wanted`, or if that is None, the new states."""
        slots = [self._cache.reserve(row.sequence_id, row.start + row.length) for row in rows]
        run = range(min(slots), max(slots) + 1)
        width = rows[0].length
        spread = np.zeros((len(run), width), np.int64)
        collect = np.empty((len(rows), width, 2), np.int64)
        last = np.zeros(len(run), np.int32)
        places = np.array(slots) - run.start
        spread[places] = np.arange(len(hidden)).reshape(-1, width)
        collect[..., 0] = places[:, None]
        collect[..., 1] = np.arange(width)
        last[places] = [row.start + width - 1 for row in rows]
        inputs = {
            "hidden": hidden,
            "spread": spread,
            "collect": collect.reshape(-1, 2),
            "last": last,
            "longest": np.array(last.max() + 1, np.int32),
        }
        if wanted is not None:
            inputs["wanted"] = wanted
        binding = self._binding(run)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        result = np.empty((len(hidden if wanted is None else wanted), self._width), np.float32)
        _bind(binding.bind_output, "result", result)
        with self._cache.protecting(set(run) - set(slots)):
            self._session.run_with_iobinding(binding)
        return result

    @cached_property
    def _width(self) -> int:
        return int(self._session.get_outputs()[0].shape[-1])

    def _binding(self, run: range) -> onnxruntime.IOBinding:
        """Binding a run of slots takes several calls for each layer, so steps share it until the buffers move."""
        if self._generation != self._cache.generation or len(self._bindings) > _BINDINGS_KEPT:
            self._generation = self._cache.generation
            self._bindings.clear()
            if self._rotary is not None:
                self._tables["cos"], self._tables["sin"] = self._rotary.tables(self._cache.capacity)
        if run not in self._bindings:
            binding = self._session.io_binding()
            for name, table in self._tables.items():
                binding.bind_cpu_input(name, table)
            for index, view in enumerate(self._cache.views(run)):
                _bind(binding.bind_input, f"past{index}", view)
                _bind(binding.bind_output, f"present{index}", view)
            self._bindings[run] = binding
        return self._bindings[run]


def _bind(bind: Callable[..., None], name: str, array: Array) -> None:
    bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
