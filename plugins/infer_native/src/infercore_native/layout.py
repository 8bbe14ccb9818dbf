"""Which tensors each converted file holds, and where. All of it follows from the spec, so a file has no header."""

from dataclasses import dataclass

from infercore.models import DecoderSpec
from infercore_native.structures import FLOAT_BITS, GROUP, PANEL, PLANES, TILE, Matrix, Norm

FORMAT_VERSION = 1
"""Names the cache's folder. Raise it when the bytes of any file would change their meaning."""

_ALIGNMENT = 64
_LAYER_NORMS = ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")


@dataclass(frozen=True)
class Entry:
    """A matrix, or with no `columns` a norm. Its `rows` are padded to whole tiles, so 64 divides each size."""

    rows: int
    columns: int
    bits: int
    offset: int
    has_bias: bool

    @property
    def plane_bytes(self) -> int:
        """An odd number of cache lines, so that the planes' reads fall in different sets of the cache."""
        return self.rows * rounded_up(self.columns, GROUP) * self.bits // 8 // PLANES | _ALIGNMENT

    @property
    def size(self) -> int:
        """Without the bias, which follows."""
        if self.bits == FLOAT_BITS:
            return 4 * self.rows * max(self.columns, 1)
        return PLANES * self.plane_bytes + 2 * self.rows * rounded_up(self.columns, GROUP) // GROUP

    def described(self, address: int) -> Matrix | Norm:
        bias = address + self.size if self.has_bias else None
        if not self.columns:
            return Norm(address, bias)
        return Matrix(address, bias, self.plane_bytes, self.rows, self.columns, self.bits)


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Part:
    """One file: a layer, or with no `layer` the head. It does not depend on the split, so another split reuses it."""

    def __init__(self, spec: DecoderSpec, layer: int | None, bits: int) -> None:
        self.layer, self.size, self.expert_size = layer, 0, 0
        self.entries: dict[tuple[str, int | None], Entry] = {}  # by name and expert
        self._names, hidden = spec.names, spec.hidden_size
        if layer is None:
            bits = max(bits, 8)  # an error in the head goes straight into the logits
            self._add("final_norm", hidden)
            self._add("head", spec.vocab_size, hidden, bits)
        else:
            for name in _LAYER_NORMS:
                self._add(name, hidden)
            for name in ("query_norm", "key_norm"):
                self._add(name, spec.attention.head_dim)
            self._add("qkv", spec.qkv_size, hidden, bits)
            self._add("attention_out", hidden, spec.attention.query_size, bits)
            experts = spec.mlp.experts.count if spec.mlp.experts else 0
            self._add("router", experts, hidden)
            for expert in range(experts) or [None]:
                before, inner = self.size, rounded_up(spec.mlp.size, PANEL) * (1 + spec.mlp.gated)
                self._add("mlp_in", inner, hidden, bits, expert)
                self._add("mlp_out", hidden, spec.mlp.size, bits, expert)
                self.expert_size = self.size - before
        self.file_name = f"{'head' if layer is None else f'layer{layer}'}.{bits}.bin"

    def _add(self, name: str, rows: int, columns: int = 0, bits: int = FLOAT_BITS, expert: int | None = None) -> None:
        if stored := self._names.parts(name):
            entry = self.entries[name, expert] = Entry(rounded_up(rows, TILE), columns, bits, self.size, stored[0].bias)
            self.size += entry.size + 4 * entry.rows * entry.has_bias
