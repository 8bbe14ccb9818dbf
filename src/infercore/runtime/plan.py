"""What the scheduler is allowed, and what it decides for one step."""

from dataclasses import dataclass

from infercore.contract import CacheLayout, Fork, Row
from infercore.runtime.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What all stages together allow. `depth` batches can be in flight at once. See `Capabilities` for the rest."""

    kv_tokens: int
    max_sequences: int
    max_queue: int
    prefill_chunk: int
    fork: bool
    depth: int = 1
    draft_cost: float | None = None
    prompt_cost: float | None = None
    context_cost: float = 0.0
    draft_rows: int = 1
    steered_drafts: bool = False
    runs_ahead: bool = False
    whole_prompts: bool = False
    cache: CacheLayout = CacheLayout()  # noqa: RUF009


@dataclass(frozen=True)
class Plan:
    """One step. `sequences[i]` owns `rows[i]`. The rows of `to_draft` have only places for their drafts so far."""

    sequences: tuple[Sequence, ...]
    rows: tuple[Row, ...]
    tokens: list[int]
    forks: tuple[Fork, ...]
    releases: tuple[str, ...]
    to_draft: frozenset[str] = frozenset()
