"""Decides what each step computes. It does no I/O and touches no tensor."""

from collections import deque
from dataclasses import dataclass, replace

from infercore.contract import Fork, OverloadedError, RequestError, Row, RowOutput, UnavailableError
from infercore.runtime.cache_manager import KVCacheManager
from infercore.runtime.sequence import FinishReason, Progress, Sequence
from infercore.runtime.speculation.policy import MAX_DRAFTS, Drafter, Load, Speculation
from infercore.sampling import NumpySampler

# A prompt waits for another's prefill if that would save it this many tokens.
_WORTH_WAITING_FOR = 16
# Room for each running sequence to grow, kept back at admission so that pre-emption stays rare.
_HEADROOM = 4
# While answers are streaming, a step takes this much less of a prompt, to keep the gaps between tokens short.
_BUSY_CHUNK_DIVISOR = 4


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What all stages together allow. `depth` batches can be in flight at once."""

    kv_tokens: int
    max_sequences: int
    max_queue: int
    prefill_chunk: int
    fork: bool
    depth: int = 1
    draft_cost: float | None = None
    draft_rows: int = 1


@dataclass(frozen=True)
class Plan:
    """One step. `sequences[i]` owns `rows[i]`. The rows of `to_draft` have only places for their drafts so far."""

    sequences: tuple[Sequence, ...]
    rows: tuple[Row, ...]
    tokens: list[int]
    forks: tuple[Fork, ...]
    releases: tuple[str, ...]
    to_draft: frozenset[str] = frozenset()


class Scheduler:
    """Continuous batching, first come first served.

    Plans must reach each stage in the order that `schedule` made them, and each must come back
    through `complete` or `fail`, in that order too, unless `restart` comes first.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.cache_manager = KVCacheManager(limits.kv_tokens, limits.max_sequences)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = self.drafted = self.accepted = 0
        self.speculation: Speculation | None = None

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def room(self) -> int:
        """The most load that new requests may bring it to."""
        return self.limits.max_sequences + self.limits.max_queue

    def add(self, sequences: list[Sequence]) -> None:
        self.waiting.extend(sequences)

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        """End a sequence early. It gets no more progress."""
        if sequence.finished:
            return
        if sequence in self.running:
            self._retire(sequence, keep_cache=keep_cache)
        else:
            sequence.finished = True
            self.waiting.remove(sequence)

    def restart(self, limits: Limits) -> None:
        """Forget every cache and every plan in flight. The running sequences will be replayed, oldest first."""
        while self.running:
            self._requeue(self.running.pop())
        self.limits = limits
        self.cache_manager = KVCacheManager(limits.kv_tokens, limits.max_sequences)

    def schedule(self) -> Plan | None:
        """Plan the next step, or return None if nothing can be done until a plan returns or a sequence arrives."""
        preemptions = self.preemptions
        ready = self._make_room()
        # An equal share for each batch in flight keeps every stage busy.
        share = -(-len(self.running) // self.limits.depth)
        work = [(sequence, sequence.cached, 1) for sequence in ready if sequence.uncached == 1][:share]
        decoding = len(work)
        streaming = any(len(sequence.tokens) > sequence.prompt_length for sequence in self.running)
        budget = max(self.limits.prefill_chunk // (_BUSY_CHUNK_DIVISOR if streaming else 1), 1)
        prefilling = deque(sequence for sequence in ready if sequence.uncached > 1)
        while budget > 0:
            if prefilling:
                sequence = prefilling.popleft()
                start = sequence.cached
            elif self.preemptions == preemptions and (admission := self._admit()):
                sequence, start = admission
            else:
                break
            length = min(len(sequence.tokens) - start, budget)
            work.append((sequence, start, length))
            budget -= length
        work = work or self._chunk_ahead(budget)
        drafts = self._drafts(work, decoding) if self.speculation and decoding else {}
        forks, releases = self.cache_manager.take_changes()
        if not work and not releases:
            return None
        rows, tokens = [], []
        for sequence, start, length in work:
            row = _row(sequence, start, length)
            tokens += sequence.tokens[start : start + length]
            if draft := drafts.get(sequence):
                row = replace(row, length=length + len(draft), drafts=len(draft))
                tokens += draft
            sequence.planned = start + row.length
            rows.append(row)
        to_draft = frozenset(each.id for each in drafts if each.drafter and each.drafter.asks_model)
        return Plan(tuple(sequence for sequence, _, _ in work), tuple(rows), tokens, forks, releases, to_draft)

    def complete(self, plan: Plan, outputs: tuple[RowOutput, ...]) -> None:
        for sequence, row, output in zip(plan.sequences, plan.rows, outputs, strict=True):
            if not sequence.finished:
                self._advance(sequence, row, output)

    def fail(self, plan: Plan, error: Exception) -> None:
        """End the sequences of a step that raised. The others go on."""
        for sequence in plan.sequences:
            if not sequence.finished:
                self._retire(sequence, keep_cache=False)
                sequence.notify(Progress(error=error))
            elif sequence in self.cache_manager:  # stopped in flight, and its cache can no longer be trusted
                self.cache_manager.release(sequence)

    def _drafts(self, work: list[tuple[Sequence, int, int]], decoding: int) -> dict[Sequence, list[int]]:
        """Draft for the first `decoding` rows, in room that no running sequence is about to need."""
        limits, cache_manager, drafts = self.limits, self.cache_manager, {}
        if self.speculation is None or limits.draft_cost is None or len(work) > limits.draft_rows:
            return {}
        load = Load(decoding, sum(length for _, _, length in work), limits.draft_cost)
        spare = cache_manager.max_tokens - cache_manager.running_tokens - MAX_DRAFTS * (len(self.running) - 1)
        room = min(spare, limits.prefill_chunk - load.positions)
        for sequence, _, _ in work[:decoding]:
            if sequence.logits_state is None:  # a guide must see each token before the next is drawn
                sequence.drafter = sequence.drafter or Drafter(sequence.tokens, self.speculation)
                if draft := sequence.drafter.draft(load, min(room, sequence.max_length - len(sequence.tokens) - 1)):
                    cache_manager.grow(sequence, len(draft))
                    drafts[sequence], room = draft, room - len(draft)
        return drafts

    def _chunk_ahead(self, budget: int) -> list[tuple[Sequence, int, int]]:
        """Send a prompt's next chunk before the last has come back, so that one prompt keeps every stage busy.

        It travels alone: if the chunk before it fails, this one must too, and no other sequence should.
        """
        for sequence in self.running:
            if sequence.in_flight and (rest := len(sequence.tokens) - sequence.planned) > 0:
                return [(sequence, sequence.planned, min(rest, budget))]
        return []

    def _make_room(self) -> list[Sequence]:
        """Return the running sequences that can step. The youngest give way, so the oldest always progresses."""
        ready = []
        for sequence in self.running:  # the list shrinks only from its end
            if sequence.in_flight:
                continue
            while not (fits := self.cache_manager.grow(sequence)):
                youngest = self.running[-1]
                if youngest.in_flight:
                    break
                self._preempt(self.running.pop())
                if youngest is sequence:
                    break
            if fits:
                ready.append(sequence)
        return ready

    def _preempt(self, sequence: Sequence) -> None:
        self.cache_manager.release(sequence)
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        sequence.cached = sequence.planned = 0  # replaying its tokens rebuilds the cache
        self.waiting.appendleft(sequence)

    def _admit(self) -> tuple[Sequence, int] | None:
        """Start the first waiting sequence, if it fits. Return it with the number of tokens that a fork supplies."""
        while self.waiting and len(self.waiting[0].tokens) > self.limits.kv_tokens:  # after a restart with less room
            self.stop(outgrown := self.waiting[0], keep_cache=False)
            reason = f"The answer has outgrown the {self.limits.kv_tokens} tokens that the remaining nodes can hold."
            outgrown.notify(Progress(error=UnavailableError(reason)))
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        if not self.cache_manager.can_admit(len(sequence.tokens) + _HEADROOM * len(self.running)):
            return None
        donor, shared = None, 0
        if self.limits.fork:
            for other in self.cache_manager:
                if (length := sequence.shared_prefix(other, min(sequence.reusable, other.cached))) > shared:
                    donor, shared = other, length
            if self._is_being_computed(sequence, shared + _WORTH_WAITING_FOR):
                return None
        self.cache_manager.admit(sequence, donor, shared)
        self.running.append(self.waiting.popleft())
        if sequence.reused is None:
            sequence.reused = shared
        return sequence, shared

    def _is_being_computed(self, sequence: Sequence, length: int) -> bool:
        return length <= sequence.reusable and any(
            length <= len(other.tokens) and sequence.shared_prefix(other, length) == length for other in self.running
        )

    def _advance(self, sequence: Sequence, row: Row, output: RowOutput) -> None:
        sequence.cached = row.start + row.length - row.drafts
        is_through = not sequence.uncached
        if row.targets:  # a replay may score some positions again
            output = replace(output, scores=output.scores[sequence.scored - row.start :])
            sequence.scored += len(output.scores)
        reason: FinishReason | None = None
        end_logprob = None
        if row.drafts and sequence.drafter:
            sequence.drafter.learn(row.drafts, accepted := len(output.tokens) - 1)
            self.drafted, self.accepted = self.drafted + row.drafts, self.accepted + accepted
            sequence.planned = sequence.cached = sequence.cached + accepted
        if not sequence.end_ids.isdisjoint(output.tokens):
            end = next(index for index, token in enumerate(output.tokens) if token in sequence.end_ids)
            reason, end_logprob = "stop", next(iter(output.logprobs[end:]), None)
            output = RowOutput(output.tokens[:end], output.logprobs[:end], output.scores)
            sequence.tokens += output.tokens
            sequence.cached = min(sequence.cached, len(sequence.tokens))
        elif is_through:
            try:
                reason = sequence.extend(output.tokens)
            except RequestError as error:
                self._retire(sequence, keep_cache=True)
                sequence.notify(Progress(error=error))
                return
        if reason:
            self._retire(sequence, keep_cache=True)
        if reason or output.tokens or output.scores:
            sequence.notify(Progress(output, reason, end_logprob=end_logprob))

    def _retire(self, sequence: Sequence, *, keep_cache: bool) -> None:
        # A row may still be in flight. Its release follows it down the pipeline, and forks take only `cached`.
        sequence.finished, sequence.drafter, sequence.logits_state = True, None, None
        self.running.remove(sequence)
        if keep_cache and self.limits.fork and sequence.cached:
            self.cache_manager.park(sequence)
        else:
            self.cache_manager.release(sequence)


def check_room(count: int, load: int, room: int) -> None:
    """Refuse `count` more sequences if they would overfill the queue."""
    if count > room:  # trying again could never help
        raise RequestError(f"The request asks for {count} answers, and the queue holds {room}.", "n")
    if load + count > room:
        raise OverloadedError(f"The queue is full: {load} answers are running or waiting. Try again soon.")


def _row(sequence: Sequence, start: int, length: int) -> Row:
    end = start + length
    samples = end == len(sequence.tokens) and sequence.finish_reason is None
    steering = sequence.logits_state.steering if sequence.logits_state else None
    sampler = NumpySampler(sequence.settings, end, steering) if samples else None
    if sequence.prompt_logprobs is None or min(end, sequence.prompt_length - 1) <= sequence.scored:
        return Row(sequence.id, start, length, sampler, logprobs=sequence.logprobs)
    targets = tuple(sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)])
    return Row(sequence.id, start, length, sampler, targets, sequence.logprobs, sequence.prompt_logprobs)
