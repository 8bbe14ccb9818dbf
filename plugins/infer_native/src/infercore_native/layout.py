"""Which tensors each converted file holds, and where. All of it follows from the spec, so a file has no header.

A quantised checkpoint has no such files. It is laid out in memory alone, with each part of a matrix on its own.
"""

import ctypes
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from infercore.models import BlockMatrix, DecoderSpec, DecoderWeights, LatentAttentionSpec, LayerSpec, Stored
from infercore_native.compiler import BLOCK_FORMATS
from infercore_native.structures import FLOAT_BITS, GROUP, PANEL, PLANES, TILE, Matrix, Norm, rounded_up

FORMAT_VERSION = 1
"""Names the cache's folder. Raise it when the bytes of any file would change their meaning."""

INT4_VERSION = 2
"""Names the files of 4-bit layers. Those of version 1 have other levels, and are read but no longer written."""

OF_EACH_EXPERT = ("mlp_in", "mlp_out")
_ALIGNMENT = 64
# A file has them in this order, and then each expert's.
_VECTORS = (
    *("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm", "query_norm", "key_norm"),
    *("conv", "decay_log", "decay_bias", "state_norm"),
    *("sinks", "choice_bias", "expert_scales", "router_norm", "experts_norm", "experts_post_norm", "shared_post_norm"),
    *("input_norm", "input_post_norm", "layer_scale"),
)
_MATRICES = (
    *("qkv", "gate", "rates", "attention_out", "router", "shared_in", "shared_out", "shared_gate"),
    *("query_up", "key_up", "value_up", "input_projection", "input_gate", "input_out"),
)
_OF_EACH_HEAD = ("key_up", "value_up")
_UNQUANTISED = ("rates", "router", "shared_gate")  # they are small, and each of their outputs steers many others


@dataclass(frozen=True)
class Entry:
    """A matrix, or with no `columns` a vector. Its `rows` are padded to whole tiles, so 64 divides each size.

    With a `source` it is one part of a matrix, which the `next` follows. A format that the kernels lack gets `bits`.
    If several `heads` each have rows of their own, each one's are padded.
    """

    rows: int
    columns: int
    bits: int
    offset: int
    has_bias: bool
    is_gated: bool
    source: BlockMatrix | None = None
    next: "Entry | None" = None
    heads: int = 1
    version: int = INT4_VERSION
    is_spread: bool = False

    @property
    def format(self) -> str | None:
        """The block format that it is held in, if it is."""
        name = None if self.source is None else self.source.format.name
        return name if name in BLOCK_FORMATS else None

    @property
    def plane_bytes(self) -> int:
        """An odd number of cache lines, so that the planes' reads fall in different sets of the cache."""
        return self.rows * rounded_up(self.columns, GROUP) * self.bits // 8 // PLANES | _ALIGNMENT

    @property
    def size(self) -> int:
        """Without the bias, which follows."""
        if self.source is not None and self.format:
            return rounded_up(self.rows * self.source.row_bytes, _ALIGNMENT) + PLANES * _ALIGNMENT
        if self.bits == FLOAT_BITS:
            return 4 * self.rows * max(self.columns, 1)
        return PLANES * self.plane_bytes + 2 * self.rows * rounded_up(self.columns, GROUP) // GROUP

    @property
    def end(self) -> int:
        return self.offset + self.size + 4 * self.rows * self.has_bias

    def parts(self) -> Iterator["Entry"]:
        yield self
        yield from self.next.parts() if self.next else ()

    def described(self, start: int, libraries: Mapping[str, ctypes.CDLL]) -> Matrix | Norm:
        """`start` is the address from which `offset` counts, and `libraries` have the block formats' kernels."""
        address = start + self.offset
        bias = address + self.size if self.has_bias else None
        if not self.columns:
            return Norm(address, bias)
        outputs = len(self.source or ()) // self.heads
        matrix = Matrix(address, bias, self.plane_bytes, self.rows, self.columns, self.bits, outputs, self.version)
        matrix.is_spread = self.is_spread and not self.format
        if self.format:
            kernels = libraries[self.format].round_runs, libraries[self.format].block_rows
            matrix.round_runs, matrix.block_rows = (ctypes.cast(each, ctypes.c_void_p) for each in kernels)
        if self.next:
            matrix.next = ctypes.pointer(self.next.described(start, libraries))
        return matrix


class Part:
    """One file: a layer, or with no `layer` the LM head. It does not depend on the split, so any split reuses it.

    Given the weights that have `blocks`, matrices that are not held as floats come from those. A member of a group has
    an LM head of only `head_size` rows.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        layer: int | None,
        bits: int,
        blocks: DecoderWeights | None = None,
        int4_version: int = INT4_VERSION,
        head_size: int | None = None,
    ) -> None:
        self.layer, self.size, self.idle_size = layer, 0, 0
        self._blocks, self._version = blocks, int4_version
        # An encoder's norms leave outliers, and users store its vectors. So QKV stays float, and the rest is spread.
        self._is_guarded = spec.is_encoder and bits == 8
        self.entries: dict[tuple[str, int | None], Entry] = {}  # by name and expert
        if layer is None:
            bits = max(bits, 6)  # an error in the LM head goes straight into the logits
            self._add(("final_norm", None), spec.names.final_norm, spec.hidden_size)
            if not spec.pools:
                self._add(("head", None), spec.names.head, head_size or spec.vocab_size, spec.hidden_size, bits)
        else:
            self._add_layer(spec.layers[layer], bits)
        version = f".v{int4_version}" if bits == 4 and int4_version > 1 else ""
        name = f"layer{layer}" if layer is not None else "norm" if spec.pools else "head"
        self.file_name = f"{name}.{bits}{version}.bin"

    def _add_layer(self, layer: LayerSpec, bits: int) -> None:
        shapes, parts, experts = layer.shapes, layer.names.parts, layer.ffn.experts
        for name in filter(parts, _VECTORS):
            self._add((name, None), parts(name)[0], math.prod(shapes[name]))
        keys: list[tuple[str, int | None]] = [(name, None) for name in filter(parts, _MATRICES)]
        keys += [(name, expert) for expert in (experts.held if experts else [None]) for name in OF_EACH_EXPERT]
        for name, expert in keys:
            rows, columns = shapes[name]
            own_bits = FLOAT_BITS if name in _UNQUANTISED or (self._is_guarded and name == "qkv") else bits
            is_gated = layer.ffn.gated and name in ("mlp_in", "shared_in")
            heads = layer.mixer.heads if isinstance(layer.mixer, LatentAttentionSpec) and name in _OF_EACH_HEAD else 1
            size = self._add((name, expert), parts(name)[0], rows, columns, own_bits, is_gated=is_gated, heads=heads)
            if experts and expert is not None and expert >= experts.held.stop - experts.idle:
                self.idle_size += size

    def _add(
        self,
        key: tuple[str, int | None],
        stored: Stored,
        rows: int,
        columns: int = 0,
        bits: int = FLOAT_BITS,
        *,
        is_gated: bool = False,
        heads: int = 1,
    ) -> int:
        start, (name, expert) = self.size, key
        padded = 2 * rounded_up(rows // 2, PANEL) if is_gated else _padded(rows, heads)
        entry = Entry(padded, columns, bits, start, stored.bias, is_gated, heads=heads, version=self._version)
        entry = replace(entry, is_spread=self._is_guarded and bits == 8)
        if self._blocks and bits != FLOAT_BITS and (sources := self._blocks.blocks(name, self.layer, expert)):
            halves = [sources[0][: rows // 2], sources[0][rows // 2 :]] if is_gated and len(sources) == 1 else sources
            entry = _in_parts(replace(entry, is_gated=False), halves)
        self.entries[key] = entry
        self.size = max(part.end for part in entry.parts())
        return self.size - start


def _padded(rows: int, heads: int) -> int:
    return heads * rounded_up(rows // heads, TILE)


def _in_parts(entry: Entry, sources: list[BlockMatrix]) -> Entry:
    first = replace(entry, rows=_padded(len(sources[0]), entry.heads), source=sources[0])
    return replace(first, next=_in_parts(replace(entry, offset=first.end), sources[1:])) if sources[1:] else first
