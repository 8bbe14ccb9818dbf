"""One answer in the making. The head node holds its tokens, and stages hold only caches of them."""

import uuid
from collections.abc import Callable
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from infercore.contract import Array, RequestError, Row, RowOutput, SamplerSettings, TokenLogprob
from infercore.runtime.speculation.policy import Drafter
from infercore.sampling import NumpySampler, Steering

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]

_RECURRING = 4  # tokens after its last isolation
_STRIDES = (1024, 32, 1)  # comparing slices runs at the speed of C
_PLAIN_ROW = vars(Row("", 0, 1))


class Steerer(Protocol):
    """What the scheduler needs of a sequence's penalties, biases and grammar."""

    @property
    def steering(self) -> Steering | None:
        """For the next token. None leaves it to the plain sampler."""

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""

    def accept(self, token: int) -> None:
        """Move past a token of the answer. It raises a RequestError if the request then allows no other."""


@dataclass(slots=True)  # a frozen one takes twice as long to make, for each token
class Progress:
    """What one step did for a sequence. The last one has a `finish_reason` or an `error`."""

    output: RowOutput = field(default_factory=RowOutput)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    end_logprob: TokenLogprob | None = None


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """Once it is added, only the scheduler changes a sequence.

    Attributes:
        tokens: The prompt, and then all that has been generated.
        max_length: The sequence ends when it has this many tokens.
        notify: Is told of each step's progress. It must not call the scheduler.
        breakpoints: Ascending positions in the prompt at which later prompts are likely to differ from it.
        unpooled: The positions whose final hidden states have yet to be added to `pooled`.
        second_segment: See `Row`.
        spares_donor: It never takes over the cache that it is forked from, since others are about to need that.
        cached: Leading tokens that every stage is known to have cached.
        planned: Leading tokens that have been sent to the stages.
        reach: The end of its last row, drafts and all. That is where the stages' windows and state are.
        restore: The snapshot that its next row goes back to.
        snapshot_at: The positions at which its rows save snapshots.
        is_importing: It has room, and the disk cache is bringing its tokens up to `planned`. It gets no row meanwhile.
        awaited: While it waits, another that is computing the same beginning, and how far that must get.
        scored: Leading positions whose next prompt token has been scored, or need not be.
        reused: Prompt tokens that came from another sequence's cache at first admission.
        origins: The names of the sequence and the snapshot that its present cache was forked from, if any.
        isolated_until: After a fault that may have been another's, it shares no step and no cache up to here.
        last_row: Kept until the next is made. A batch's worth of new objects at once would start a garbage collection.
    """

    id: str
    tokens: list[int]
    max_length: int
    settings: SamplerSettings
    notify: Callable[[Progress], None]
    end_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    scored: int = 0
    logits_state: Steerer | None = None
    breakpoints: tuple[int, ...] = ()
    unpooled: range = range(0)
    second_segment: int | None = None
    spares_donor: bool = False

    prompt_length: int = field(init=False)
    pooled: Array | None = field(init=False, default=None)
    cached: int = field(init=False, default=0)
    planned: int = field(init=False, default=0)
    reach: int = field(init=False, default=0)
    restore: str | None = field(init=False, default=None)
    snapshot_at: frozenset[int] = field(init=False, default=frozenset())
    is_importing: bool = field(init=False, default=False)
    awaited: "tuple[Sequence, int] | None" = field(init=False, default=None)
    reused: int | None = field(init=False, default=None)
    origins: tuple[str, ...] = field(init=False, default=())
    isolated_until: int = 0
    drafter: Drafter | None = field(init=False, default=None)
    last_row: Row | None = field(init=False, default=None)
    finished: bool = field(init=False, default=False)
    _isolation: range | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def in_flight(self) -> bool:
        """Whether the pipeline has a row of it. Only the chunks of a prompt can be there together."""
        return self.planned > self.cached

    @property
    def uncached(self) -> int:
        """How many tokens must still go through the model before the next can be sampled."""
        return len(self.tokens) - self.cached

    @property
    def reusable(self) -> int:
        """How many leading tokens a fork may supply. Positions whose results are needed must be computed."""
        if self.isolated_until:
            return 0
        if self.unpooled:
            return self.unpooled.start
        unscored = self.prompt_logprobs is not None and self.scored < self.prompt_length - 1
        return self.scored if unscored else len(self.tokens) - 1

    @property
    def steering(self) -> Steering | None:
        return None if self.logits_state is None else self.logits_state.steering

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it can have no more tokens, if that is so."""
        if self.logits_state is not None and self.logits_state.is_complete:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None

    def plain_row(self) -> Row | None:
        """Plan the usual row of a sequence that decodes: in mid-answer, with no snapshot. For any other, do nothing."""
        start = self.cached
        if start < self.prompt_length or self.restore or start in self.snapshot_at:
            return None
        self.planned = self.reach = start + 1
        fields = _PLAIN_ROW.copy()
        fields["sequence_id"], fields["start"], fields["logprobs"] = self.id, start, self.logprobs
        fields["sampler"] = NumpySampler(self.settings, start + 1, self.steering)
        self.last_row = row = object.__new__(Row)  # a frozen dataclass's own __init__ takes four times as long
        object.__setattr__(row, "__dict__", fields)
        return row

    def extend(self, tokens: tuple[int, ...]) -> FinishReason | None:
        """Append what was sampled. It raises a RequestError if the request then allows no token."""
        self.tokens += tokens
        if self.logits_state is None:
            return "length" if len(self.tokens) >= self.max_length else None
        try:
            for token in tokens:
                self.logits_state.accept(token)
        except RequestError:
            if len(self.tokens) < self.max_length:  # or else nothing more is needed
                raise
        return self.finish_reason

    def pool(self, positions: range, total: Array) -> None:
        """Take the sum of a row's states. A replay does not ask for those again."""
        self.pooled = total if self.pooled is None else self.pooled + total
        self.unpooled = range(positions.stop, self.unpooled.stop)

    def forget_cache(self) -> None:
        """The stages no longer hold any of it. Replaying its tokens rebuilds that."""
        self.cached = self.planned = self.reach = 0
        self.restore, self.snapshot_at, self.origins, self.is_importing = None, frozenset(), (), False

    def isolate(self, position: int) -> None:
        """Keep it apart up to `position`, or further if faults recur at once, as when every shared step fails."""
        last = self._isolation
        span = 4 * len(last) + 3 if last is not None and position <= last.stop + _RECURRING else 0
        self._isolation, self.isolated_until = range(position, position + span), position + span
        self.rename()

    def rename(self) -> None:
        """Take a new id, so that its rows and its release that are still in flight are not taken for new ones."""
        self.id = f"{self.id.partition('/')[0]}/{uuid.uuid4().hex[:8]}"


def common_length(one: Listed[object], other: Listed[object]) -> int:
    """Count the leading items that two sequences of the same type have in common."""
    start, limit = 0, min(len(one), len(other))
    for stride in _STRIDES:
        while start < limit and one[start : (end := min(start + stride, limit))] == other[start:end]:
            start = end
    return start
