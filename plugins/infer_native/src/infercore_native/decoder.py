"""Describes a stage to the kernels, and owns all the memory that the description points to."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from infercore import EngineError, Row
from infercore.contract import Array
from infercore.models import DecoderSpec
from infercore_native import memory, structures
from infercore_native.cache import Cache
from infercore_native.exchange import Exchange
from infercore_native.layers import Mixer, Settings, ffn, mixer_of
from infercore_native.layout import OF_EACH_EXPERT, Part
from infercore_native.rope import RopeTables
from infercore_native.structures import BUNDLE, ROOM_BYTES, ROOM_MULTIPLE, filled, rounded_up

Reader = Callable[[Part, Array], None]
"""Fills an array with the bytes of a part."""


def workspace_widths(spec: DecoderSpec, settings: Settings) -> dict[str, int]:
    """The bytes that one position needs in each of a pass's buffers."""
    mixers = [mixer_of(layer, settings) for layer in spec.layers]
    inputs = max(layer.input_size for layer in spec.layers)
    floats = {
        **dict.fromkeys(("normed", "update"), spec.hidden_size),
        "mixed": max(layer.mixer.output_size for layer in spec.layers),
        "scratch": max(inputs, *(mixer.scratch for mixer in mixers), *map(ffn.scratch, spec.layers)),
    }
    inner = (*(mixer.matmul_inputs for mixer in mixers), *(ffn.inner_size(layer.ffn) for layer in spec.layers))
    widest = max(spec.hidden_size, floats["mixed"], inputs, *inner)
    return {"blocks": -(-widest // ROOM_MULTIPLE) * ROOM_BYTES} | {name: 4 * n for name, n in floats.items()}


def head_size(spec: DecoderSpec, settings: Settings) -> int:
    """The rows of the LM head that this engine has."""
    group = settings.config.group
    return spec.vocab_size if group is None else len(spec.head_rows[group.rank])


class Decoder:
    def __init__(
        self,
        kernels: ctypes.CDLL,
        block_kernels: Mapping[str, ctypes.CDLL],
        spec: DecoderSpec,
        parts: Sequence[Part],
        read: Reader,
        settings: Settings,
        exchange: Exchange | None = None,
    ) -> None:
        self._kernels, self._widths = kernels, workspace_widths(spec, settings)
        self._block_kernels, self._exchange, self._head_rows = block_kernels, exchange, spec.head_rows
        self._weights = memory.zeros(sum(part.size for part in parts), huge=True)
        self._rope = RopeTables()
        self._buffers: dict[str, Array] = {}
        offsets = accumulate((part.size for part in parts), initial=0)
        loaded = {part.layer: self._load(part, read, offset) for part, offset in zip(parts, offsets, strict=False)}
        layers = {index: weights for index, weights in loaded.items() if index is not None}
        mixers = {index: mixer_of(spec.layers[index], settings) for index in layers}
        self.cache = Cache([mixer.cache for mixer in mixers.values()])
        self._model = filled(
            structures.Model,
            loaded.get(None, {}),
            layers=self._describe(spec, mixers, layers),
            layer_count=len(layers),
            vocab_size=0 if spec.pools else head_size(spec, settings),
            last_writer=max(place for place, mixer in enumerate(mixers.values()) if mixer.kv_source is None),
            logit_cap=spec.logit_cap or 0,
        )
        pool = kernels.open_pool(settings.config.threads)
        if not pool:
            raise MemoryError
        self._pass = structures.Pass(pool=pool, hidden_size=spec.hidden_size, epsilon=spec.norm.epsilon)
        self._pass.is_centred, self._pass.is_stream_normed = spec.norm.kind == "layer", spec.normed_stream

    def run(self, rows: Sequence[Row], stream: Array, wanted: Array, inputs: tuple[Array, Array] | None) -> Array:
        """Take float32 `[T, H]`, and overwrite it. Return it, or on the last stage the results at `wanted`.

        `inputs` are from `LayerInputs`, and may be overwritten too.
        """
        self._make_room(len(stream))
        self._rope.extend(max(row.start + row.length for row in rows))
        wanted = np.ascontiguousarray(wanted, np.int64)
        logits = np.empty((len(wanted), self._model.vocab_size), np.float32)
        work = self._pass
        work.rows = (structures.Row * len(rows))(*self.cache.reserve(rows))
        work.row_count, work.count = len(rows), len(stream)
        work.wanted, work.wanted_count = wanted.ctypes.data, len(wanted)
        work.stream, work.logits = stream.ctypes.data, logits.ctypes.data
        if inputs:
            work.embedded, work.layer_inputs = (each.ctypes.data for each in inputs)
        if not self._kernels.run_pass(self._model, work):
            fault = self._exchange and self._exchange.take_fault()
            raise fault or MemoryError("There is no room for the attention's work.")
        self.cache.trim(rows)
        if self._model.head.data:
            return self._exchange.whole_logits(logits, self._head_rows) if self._exchange and len(wanted) else logits
        if not self._model.final_norm.gain:
            return stream
        return self._buffers["normed"].view(np.float32)[: stream.size].reshape(stream.shape)[: len(wanted)].copy()

    def close(self) -> None:
        self._kernels.close_pool(self._pass.pool)

    def _load(self, part: Part, read: Reader, offset: int) -> dict[str, Any]:
        read(part, room := self._weights[offset : offset + part.size])
        fields: dict[str, Any] = {}
        for (name, _), entry in part.entries.items():
            described = entry.described(room.ctypes.data, self._block_kernels)
            fields[name] = [*fields.get(name, ()), described] if name in OF_EACH_EXPERT else described
        return {name: (structures.Matrix * len(x))(*x) if isinstance(x, list) else x for name, x in fields.items()}

    def _describe(self, spec: DecoderSpec, mixers: Mapping[int, Mixer], layers: Mapping[int, dict[str, Any]]) -> Any:
        offsets = dict(zip(mixers, self.cache.offsets, strict=True))
        self._mixer_weights: list[ctypes.Structure] = []
        described = []
        for index, mixer in mixers.items():
            layer, weights = spec.layers[index], layers[index]
            if (source := index if mixer.kv_source is None else mixer.kv_source) not in offsets:
                raise EngineError(f"Layer {index} reads the KV cache of layer {source}. Put the two in one stage.")
            self._mixer_weights.append(own := mixer.described(weights, offsets[source], self._rope))
            kernel = ctypes.cast(self._kernels[mixer.kernel], ctypes.c_void_p)
            parts = {"mixer": kernel, "mixer_weights": ctypes.addressof(own), "ffn": ffn.described(layer.ffn, weights)}
            described.append(filled(structures.Layer, weights, **parts))
        return (structures.Layer * len(described))(*described)

    def _make_room(self, count: int) -> None:
        if count > self._pass.room:
            room = rounded_up(count, 8 * BUNDLE)
            self._buffers = {name: memory.zeros(room * width) for name, width in self._widths.items()}
            for name, buffer in self._buffers.items():
                setattr(self._pass, name, buffer.ctypes.data)
            if self._exchange:
                self._pass.group = self._exchange.described(room)
            self._pass.room = room
