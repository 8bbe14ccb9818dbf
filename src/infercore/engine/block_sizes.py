"""What the matrices of a quantised checkpoint take on an engine, which keeps some block formats packed."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from infercore.contract import LayerCosts, Shard
from infercore.engine.sizes import format_size
from infercore.models import BlockMatrix, Checkpoint
from infercore.models.names import LARGE, MATRICES, OF_EACH_EXPERT

logger = logging.getLogger(__name__)

_SMALLEST_FLOAT = 2


@dataclass(frozen=True)
class BlockSizes:
    """The sizes are the bytes of one weight, as in `Footprint`."""

    checkpoint: Checkpoint
    packed: Mapping[str, float]
    weight_size: float
    table_size: float

    def table(self, name: str) -> int:
        return sum(self._held(part, self.table_size) for part in self.checkpoint.weights.blocks(name))

    def layer(self, index: int) -> LayerCosts:
        sizes = [(self._held(part, self.weight_size), *counts) for part, *counts in self._parts(index, MATRICES)]
        return LayerCosts(
            weight_bytes=sum(size * copies for size, copies, _ in sizes),
            idle_bytes=sum(size * idle for size, _, idle in sizes),
        )

    def report_unpacking(self, shard: Shard, quantize: str | None) -> None:
        """Say what it costs that the engine does not compute on some of a stage's formats."""
        parts = [(part, n, self.weight_size) for index in shard.layers for part, n, _ in self._parts(index, LARGE)]
        parts += [
            (part, 1, self.table_size) for part in self.checkpoint.weights.blocks("head") if shard.is_last_layer()
        ]
        changed = [
            (part, copies, size)
            for part, copies, size in parts
            if part.format.name not in self.packed and (part.format.size > 1 or size < _SMALLEST_FLOAT)
        ]
        if not changed and quantize:
            logger.warning(
                "--quantize %s changes nothing, since the file's own weights are kept as they are.", quantize
            )
        if changed:
            logger.warning(
                "The weights in %s are %s. They take %s, where the file has %s.",
                ", ".join(sorted({part.format.name for part, _, _ in changed})),
                " and ".join(sorted({_fate(size) for _, _, size in changed})),
                format_size(sum(copies * self._held(part, size) for part, copies, size in changed)),
                format_size(sum(copies * part.nbytes for part, copies, _ in changed)),
            )

    def _held(self, part: BlockMatrix, other_size: float) -> int:
        return int(len(part) * part.columns * self.packed.get(part.format.name, other_size))

    def _parts(self, index: int, names: Iterable[str]) -> Iterator[tuple[BlockMatrix, int, int]]:
        """Yield each with how many such the layer has, and how many of those one token leaves unread."""
        layer = self.checkpoint.spec.layers[index]
        for name in filter(layer.names.parts, names):
            experts = layer.ffn.experts if name in OF_EACH_EXPERT else None
            for part in self.checkpoint.weights.blocks(name, index, 0 if experts else None):
                yield (part, len(experts.held), experts.idle) if experts else (part, 1, 0)


def _fate(size: float) -> str:
    return "unpacked to floats" if size >= _SMALLEST_FLOAT else f"quantised again, to int{8 if size >= 1 else 4}"
