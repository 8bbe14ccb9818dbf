"""Block formats, and matrices that a checkpoint stores in one."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from io import FileIO
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from infercore.contract import Array, ModelError

_DECODED_AT_ONCE = 1 << 18  # weights, so that a decoder's temporaries stay in the CPU's cache
_MOST_SPREAD = 4  # rows that lie further apart than this, on average, are read one by one


@dataclass(frozen=True)
class Codes:
    """Each weight is exactly `levels[code] * scale + offset`. Without `levels`, a code stands for itself.

    Attributes:
        codes: uint8 `[rows, columns]`, each of `bits` bits.
        scales: float32 `[rows, groups]`, as are the `offsets`. A group is as many consecutive columns as that makes.
    """

    codes: Array
    scales: Array
    offsets: Array
    bits: int
    levels: tuple[int, ...] | None = None

    def floats(self) -> Array:
        levels = self.codes if self.levels is None else np.array(self.levels, np.int8)[self.codes]
        weights: Array = levels.reshape(*self.scales.shape, -1) * self.scales[..., None]
        weights += self.offsets[..., None]
        return weights.reshape(self.codes.shape)


@dataclass(frozen=True)
class BlockFormat:
    """Stores each `size` consecutive weights of a row in `block_bytes` bytes. Floats are blocks of one.

    Attributes:
        name: GGML's name for it, if it has one. An engine that knows the name may compute on the bytes.
        decode: Takes uint8 `[blocks, block_bytes]`, and returns floats `[blocks, size]`.
        split: The same, but returns a row of `Codes` for each block. Not every format has such a form.
    """

    name: str
    size: int
    block_bytes: int
    decode: Callable[[Array], Array] = field(compare=False)
    split: Callable[[Array], Codes] | None = field(default=None, compare=False)

    @property
    def weight_size(self) -> float:
        """The bytes of one weight, with its share of any scales."""
        return self.block_bytes / self.size


def _bfloat16(blocks: Array) -> Array:
    floats: Array = blocks.view(import_module("ml_dtypes").bfloat16)  # too slow to import at every start
    return floats


FLOATS = (
    BlockFormat("F32", 1, 4, lambda blocks: blocks.view("<f4")),
    BlockFormat("F16", 1, 2, lambda blocks: blocks.view("<f2")),
    BlockFormat("BF16", 1, 2, _bfloat16),
)


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """Rows of a stored tensor, which stays on disk until they are read. Indexing it chooses some of them.

    Attributes:
        rows: The place of each in the stored matrix.
        locate: Returns the tensor's file, downloading it if need be, and where the matrix begins in that.
    """

    format: BlockFormat
    columns: int
    rows: Array
    locate: Callable[[], tuple[Path, int]] = field(repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Array) -> "BlockMatrix":
        return replace(self, rows=self.rows[rows])

    @property
    def row_bytes(self) -> int:
        return self.columns // self.format.size * self.format.block_bytes

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def read(self, file: FileIO | None = None, start: int = 0) -> Array:
        """Return uint8 `[rows, row_bytes]`. A caller that keeps the `file` open also gives the tensor's `start`."""
        path, start = self.locate() if file is None else (Path(str(file.name)), start)
        low, high = int(self.rows.min()), int(self.rows.max()) + 1
        is_scattered = high - low > _MOST_SPREAD * len(self)
        data = np.empty((len(self) if is_scattered else high - low, self.row_bytes), np.uint8)
        runs: Iterable[tuple[int, Array]] = (
            zip(self.rows.tolist(), data, strict=True) if is_scattered else [(low, data)]
        )
        try:
            with nullcontext(file) if file else FileIO(path) as opened:
                for row, into in runs:
                    opened.seek(start + row * self.row_bytes)
                    _fill(opened, into.data.cast("B"))
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error}.") from None
        return data if is_scattered or np.array_equal(self.rows, np.arange(low, high)) else data[self.rows - low]

    def floats(self) -> Array:
        """Return `[rows, columns]`, as float32 unless they are stored as other floats."""
        if self.format.size == 1:
            return self.decoded(self.read())
        weights, step = np.empty((len(self), self.columns), np.float32), max(_DECODED_AT_ONCE // self.columns, 1)
        for first in range(0, len(self), step):
            weights[first : first + step] = self.decoded(self[first : first + step].read())
        return weights

    def decoded(self, data: Array) -> Array:
        """Return the floats of rows that `read` gave."""
        with np.errstate(all="ignore"):  # a damaged scale fails the request whose logits it reaches
            return self.format.decode(data.reshape(-1, self.format.block_bytes)).reshape(len(data), self.columns)

    def codes(self) -> Codes:
        """Read it in the form that the format's `split` gives."""
        if self.format.split is None:
            raise ModelError(f"{self.format.name} has no integer codes with a scale and an offset.")
        split = self.format.split(self.read().reshape(-1, self.format.block_bytes))
        codes, scales, offsets = (each.reshape(len(self), -1) for each in (split.codes, split.scales, split.offsets))
        return replace(split, codes=codes, scales=scales, offsets=offsets)


@lru_cache(64)
def row_indexes(rows: int | tuple[int, ...]) -> Array:
    """Layers and experts share them. A large MoE would otherwise hold hundreds of megabytes of these."""
    indexes = np.arange(rows) if isinstance(rows, int) else np.array(rows)
    indexes.flags.writeable = False
    return indexes


def rows_by_part(rows: Array, heights: Iterable[int]) -> list[Array]:
    """Given ascending rows of a matrix whose parts have these `heights`, return each part's own."""
    ends = pairwise(accumulate(heights, initial=0))
    return [rows[(start <= rows) & (rows < end)] - start for start, end in ends]


def _fill(file: FileIO, into: memoryview) -> None:
    while into:  # one call reads at most 2 GiB
        if not (count := file.readinto(into)):
            raise ModelError(f"{file.name} is truncated. Delete it and fetch it again.")
        into = into[count:]
