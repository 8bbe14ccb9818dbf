"""Describes a stage to the kernels, and owns all the memory that the description points to."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from infercore import EngineError, Row
from infercore.contract import Array
from infercore.models import AttentionSpec, DecoderSpec
from infercore_native import memory, structures
from infercore_native.cache import KVCache
from infercore_native.layout import Part, rounded_up
from infercore_native.structures import BLOCK_BYTES, BUNDLE, GROUP

_MOST_GROWTH = 8192  # of the rotary tables at a time, in positions


def workspace_widths(spec: DecoderSpec) -> dict[str, int]:
    """The bytes that one position needs in each of a pass's buffers."""
    experts = spec.mlp.experts.count if spec.mlp.experts else 0
    floats = {
        **dict.fromkeys(("normed", "update"), spec.hidden_size),
        "projected": max(spec.qkv_size, spec.mlp.size),
        "attended": spec.attention.query_size,
        "shares": experts,
        "dealt": spec.hidden_size * bool(experts),
    }
    groups = rounded_up(max(spec.hidden_size, spec.attention.query_size, spec.mlp.size), GROUP) // GROUP
    return {"blocks": groups * BLOCK_BYTES} | {name: 4 * count for name, count in floats.items()}


class Decoder:
    def __init__(
        self,
        kernels: ctypes.CDLL,
        spec: DecoderSpec,
        parts: Sequence[Part],
        folder: Path,
        threads: int,
        *,
        is_half: bool,
    ) -> None:
        self._kernels, self._spec, self._is_half = kernels, spec, is_half
        self._weights = memory.zeros(sum(part.size for part in parts), huge=True)
        self._attentions: dict[AttentionSpec, structures.Attention] = {}
        self._tables: list[Array] = []
        self._buffers: dict[str, Array] = {}
        self._pass, self._room, self._reach = structures.Pass(), 0, 0
        layers, head = [], {}
        for part, offset in zip(parts, accumulate((part.size for part in parts), initial=0), strict=False):
            fields = self._load(part, folder, self._weights[offset : offset + part.size])
            if part.layer is None:
                head = fields
            else:
                layers.append(structures.Layer(**fields, attention=self._attention(spec.attention_of(part.layer))))
        experts = spec.mlp.experts
        self._model = structures.Model(
            layers=(structures.Layer * len(layers))(*layers),
            **head,
            layer_count=len(layers),
            hidden_size=spec.hidden_size,
            mlp_size=spec.mlp.size,
            vocab_size=spec.vocab_size,
            activation=structures.ACTIVATIONS[spec.mlp.activation],
            is_gated=spec.mlp.gated,
            is_centred=spec.norm.kind == "layer",
            **(
                {"experts": experts.count, "chosen": experts.chosen, "renormalise": experts.renormalise}
                if experts
                else {}
            ),
            epsilon=spec.norm.epsilon,
            pool=kernels.open_pool(threads),
        )
        if not self._model.pool:
            raise MemoryError

    def run(self, rows: Sequence[Row], cache: KVCache, stream: Array, wanted: Array) -> Array:
        """Take float32 `[T, H]`, and overwrite it. Return it, or with a head the logits at `wanted`."""
        self._make_room(len(stream), max(row.start + row.length for row in rows))
        tables = [cache.reserve(row.sequence_id, row.start, row.start + row.length) for row in rows]
        described = (
            structures.Row(own.ctypes.data, row.start, row.length) for own, row in zip(tables, rows, strict=True)
        )
        wanted = np.ascontiguousarray(wanted, np.int64)
        logits = np.empty((len(wanted), self._spec.vocab_size), np.float32)
        work = self._pass
        work.rows, work.row_count, work.count = (structures.Row * len(rows))(*described), len(rows), len(stream)
        work.wanted, work.wanted_count = wanted.ctypes.data, len(wanted)
        work.stream, work.logits = stream.ctypes.data, logits.ctypes.data
        if not self._kernels.run_pass(self._model, work):
            raise MemoryError("There is no room for the attention's work.")
        return logits if self._model.head.data else stream

    def close(self) -> None:
        self._kernels.close_pool(self._model.pool)

    def _load(self, part: Part, folder: Path, room: Array) -> dict[str, Any]:
        with (folder / part.file_name).open("rb") as file:
            if file.readinto(room.data) != part.size:
                raise EngineError(f"{file.name} was cut short while it was read. Start again.")
        fields: dict[str, Any] = {}
        for (name, _), entry in part.entries.items():
            described = entry.described(room.ctypes.data + entry.offset)
            fields[name] = [*fields.get(name, ()), described] if name in ("mlp_in", "mlp_out") else described
        return {name: (structures.Matrix * len(x))(*x) if isinstance(x, list) else x for name, x in fields.items()}

    def _attention(self, spec: AttentionSpec) -> Any:
        turned = len(spec.rotary.frequencies) if spec.rotary else 0
        sizes = spec.heads, spec.kv_heads, spec.head_dim, turned, min(spec.window or 0, 2**30)
        described = structures.Attention(None, None, *sizes, self._is_half, spec.scale)
        return ctypes.pointer(self._attentions.setdefault(spec, described))

    def _make_room(self, count: int, end: int) -> None:
        """Nothing is replaced until all that replaces it has been made, so a failure leaves no stale address."""
        if count > self._room:
            room = rounded_up(count, 8 * BUNDLE)
            self._buffers = {name: memory.zeros(room * width) for name, width in workspace_widths(self._spec).items()}
            for name, buffer in self._buffers.items():
                setattr(self._pass, name, buffer.ctypes.data)
            self._room = room
        if end > self._reach:
            reach = end + min(end, _MOST_GROWTH)
            tables = {spec: spec.rotary.tables(reach) for spec in self._attentions if spec.rotary}
            for spec, (cosines, sines) in tables.items():
                self._attentions[spec].cosines, self._attentions[spec].sines = cosines.ctypes.data, sines.ctypes.data
            self._tables, self._reach = [table for pair in tables.values() for table in pair], reach
