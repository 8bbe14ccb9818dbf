"""What goes into one step of one stage, and what comes out."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from infercore.contract.arrays import Array
from infercore.contract.logprobs import TokenLogprob
from infercore.contract.sampler import Sampler
from infercore.contract.shard import Shard


@dataclass(frozen=True)
class Row:
    """`length` new positions of one sequence, from position `start` on.

    A `start` below the cached length rewinds the cache first. A `start` above it is an error.

    A cache that cannot be cut there (see `CacheLayout.trimmable_length`) goes back to a snapshot: its windows and
    recurrent state at one position. A snapshot outlives its sequence, and serves any that has the same tokens cached.
    An engine that can cut anywhere ignores `restore` and `save`.

    Attributes:
        sampler: Asks for the token after the last position. None for an unfinished prompt chunk.
        targets: Asks for scores: `targets[i]` is the token that follows position `start + i`.
        logprobs: How many alternatives to report with the sampled token. None reports no log-probability.
        target_logprobs: How many alternatives to report with each target.
        drafts: How many of the last positions are drafts. The sampler is for the first of them, and a token is drawn
            for one position after another until it is not the draft. Only an engine with a `draft_cost` gets any.
        restore: The name of a snapshot at `start` to go back to, before anything else.
        save: The name under which to keep a snapshot at `start`, until a batch releases that name.
        pooled: Asks a model with the feature `pooling` for the sum of its final hidden states at these positions of
            the sequence. They are among the row's own.
        second_segment: The position from which tokens have the type 1, as a reranker's document does. None is never.
    """

    sequence_id: str
    start: int
    length: int
    sampler: Sampler | None = None
    targets: tuple[int, ...] = ()
    logprobs: int | None = None
    target_logprobs: int = 0
    drafts: int = 0
    restore: str | None = None
    save: str | None = None
    pooled: range = range(0)
    second_segment: int | None = None

    @property
    def logit_count(self) -> int:
        """How many of its positions need logits: those of the targets, the sampler and the drafts."""
        return min(len(self.targets) + (self.sampler is not None) + self.drafts, self.length)


@dataclass(frozen=True)
class Fork:
    """The new sequence `target` begins with the first `length` cached positions of `source`."""

    source: str
    target: str
    length: int


@dataclass(frozen=True)
class Batch:
    """One step's work for one stage. It may have releases and no rows.

    The forks happen first, then the releases, then the rows. A source that is also released may hand
    its cache to its last fork without a copy. A release names a sequence or a snapshot, and does nothing if
    that is unknown.

    Attributes:
        rows: At most one for each sequence.
        tokens: int64 `[T]`, the rows' ids one after another. Every stage gets them.
        hidden: `[T, H]`, the residual stream from the stage before. None on the first stage.
    """

    shard: Shard
    rows: tuple[Row, ...]
    tokens: Array
    hidden: Array | None = None
    forks: tuple[Fork, ...] = ()
    releases: tuple[str, ...] = ()

    def spans(self) -> Iterator[tuple[Row, slice]]:
        """Yield each row with its place in `tokens` and `hidden`."""
        offset = 0
        for row in self.rows:
            yield row, slice(offset, offset + row.length)
            offset += row.length

    def token_types(self) -> Array:
        """Return int64 `[T]`: 1 in each row's second segment, and otherwise 0."""
        types = np.zeros(len(self.tokens), np.int64)
        for row, span in self.spans():
            if row.second_segment is not None:
                types[span][max(row.second_segment - row.start, 0) :] = 1
        return types


@dataclass(frozen=True)
class RowOutput:
    """The last stage's answer to one row.

    Attributes:
        tokens: What was sampled. Empty if the row had no sampler. With drafts, those that were right and one more.
        logprobs: One for each of `tokens`, if the row asked.
        scores: One for each of the row's `targets`.
        error: Why the row has none of these. Its sequence's cache is then dropped, and the other rows go on.
        pooled: float32 `[H]`, if the row asked.
    """

    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    scores: tuple[TokenLogprob, ...] = ()
    error: str | None = None
    pooled: Array | None = field(default=None, compare=False)

    @classmethod
    def from_logits(cls, row: Row, logits: Array, token: int | None) -> "RowOutput":
        """Answer `row`, given logits `[N, V]` that begin with its targets' positions and end with its last."""
        scores = tuple(
            TokenLogprob.from_logits(logits[i], target, row.target_logprobs) for i, target in enumerate(row.targets)
        )
        if token is None:
            return cls(scores=scores)
        logprobs = () if row.logprobs is None else (TokenLogprob.from_logits(logits[-1], token, row.logprobs),)
        return cls((token,), logprobs, scores)


@dataclass(frozen=True)
class StepResult:
    """From the last stage, one of `outputs` for each row. From any other, `hidden` `[T, H]`."""

    hidden: Array | None = None
    outputs: tuple[RowOutput, ...] = ()
