"""Runs rows through the graph, with the cache bound in place."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime

from infercore import Row
from infercore.contract import Array
from infercore_onnx.cache import KVCache
from infercore_onnx.layout import Layout

_CALLS_KEPT = 8


class Decoder:
    """One call takes any number of one-position rows, or one longer row: the attention kernel allows no more."""

    def __init__(self, session: onnxruntime.InferenceSession, cache: KVCache, layout: Layout) -> None:
        self._session = session
        self._cache = cache
        self._layout = layout
        self._takes_positions = any(each.name == "positions" for each in session.get_inputs())
        # Another device copies an input when it is bound, and would not see it change afterwards.
        self._reuses_calls = session.get_providers() == ["CPUExecutionProvider"]
        self._generation = -1
        self._tables: dict[str, Array] = {}
        self._calls: dict[tuple[int, ...], _Call] = {}  # by slots, the oldest first

    def run(self, rows: Sequence[Row], inputs: Mapping[str, Array], wanted: Array | None) -> Array:
        """Take `hidden` and any layer inputs, each `[T, ...]`. Return the logits at any `wanted`, else the states."""
        count = len(inputs["hidden"])
        if self._takes_positions:
            inputs = {**inputs, "positions": np.array([[r.start + i] for r in rows for i in range(r.length)], np.int64)}
        slots = self._cache.reserve_all({row.sequence_id: row.start + row.length for row in rows})
        if self._generation != self._cache.generation:
            self._generation = self._cache.generation
            self._calls.clear()
            self._tables = self._layout.tables(self._cache.capacity)
        # Binding takes several calls for each layer, so a plain decoding step reuses the last one's.
        repeats = self._reuses_calls and count == len(rows) and (wanted is None or len(wanted) == len(rows))
        if repeats and (call := self._calls.get(slots)):
            call.update(rows, inputs)
        else:
            call = _Call(self._session, self._cache, self._layout, self._tables, rows, slots, inputs, wanted)
            if repeats:
                self._calls[slots] = call
                if len(self._calls) > _CALLS_KEPT:
                    del self._calls[next(iter(self._calls))]
        with self._cache.protecting(call.idle_slots):
            self._session.run_with_iobinding(call.binding)
        return call.result.copy() if repeats else call.result


class _Call:
    """The graph's inputs and outputs for rows in these slots. It owns the arrays that the binding points to."""

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        cache: KVCache,
        layout: Layout,
        tables: dict[str, Array],
        rows: Sequence[Row],
        slots: tuple[int, ...],
        inputs: Mapping[str, Array],
        wanted: Array | None,
    ) -> None:
        run, width = range(min(slots), max(slots) + 1), rows[0].length
        self.idle_slots = set(run) - set(slots)
        self._places = [slot - run.start for slot in slots]
        spread = np.zeros((len(run), width), np.int64)
        spread[self._places] = np.arange(len(rows) * width).reshape(-1, width)
        self._inputs: dict[str, Array] = {
            **{name: np.empty(array.shape, array.dtype) for name, array in inputs.items()},
            "spread": spread,
            "collect": np.array([(place, i) for place in self._places for i in range(width)], np.int64),
            "last": np.zeros(len(run), np.int32),
            "longest": np.zeros((), np.int32),
            **({} if wanted is None else {"wanted": wanted.astype(np.int64)}),
            **tables,
        }
        self.update(rows, inputs)
        count = len(inputs["hidden"] if wanted is None else wanted)
        self.result = np.empty((count, session.get_outputs()[0].shape[-1]), np.float32)
        self.binding = session.io_binding()
        _bind(self.binding.bind_output, "result", self.result)
        views = cache.views(run)
        for index, view in enumerate(views[2 * own + half] for own in layout.caches.values() for half in (0, 1)):
            self._inputs[f"past{index}"] = view
            _bind(self.binding.bind_output, f"present{index}", view)
        for name, array in self._inputs.items():
            _bind(self.binding.bind_input, name, array)

    def update(self, rows: Sequence[Row], inputs: Mapping[str, Array]) -> None:
        """Write the inputs that change from step to step."""
        for name, array in inputs.items():
            self._inputs[name][:] = array
        for place, row in zip(self._places, rows, strict=True):
            self._inputs["last"][place] = row.start + row.length - 1
        self._inputs["longest"][()] = max(row.start + row.length for row in rows)


def _bind(bind: Callable[..., None], name: str, array: Array) -> None:
    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
