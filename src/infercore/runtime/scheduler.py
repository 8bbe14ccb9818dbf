"""The scheduler: continuous batching, with chunked prefill, pre-emption and drafts. It does no I/O."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from infercore.contract import EngineError, OverloadedError, RequestError, Row, RowOutput
from infercore.runtime import prefill
from infercore.runtime.cache_manager import KVCacheManager
from infercore.runtime.plan import Limits, Plan
from infercore.runtime.prefix_reuse import Hit
from infercore.runtime.sequence import FinishReason, Progress, Sequence
from infercore.runtime.speculation.policy import MAX_DRAFTS, Drafter, Load, Speculation, beats_run_ahead
from infercore.sampling import NumpySampler

# Room for each running sequence to grow, kept back at admission so that pre-emption stays rare.
_HEADROOM = 4
# Going back to a snapshot computes the accepted drafts again.
_COST_WITH_SNAPSHOTS = 1.5
# A new drafter indexes its prompt, so many long ones begin a step apart.
_INDEXED_A_STEP = 8192


class Scheduler:
    """Sequences are admitted in order of arrival, and each step is planned for all that are running.

    Plans must reach each stage in the order that `schedule` made them, and each must come back
    through `complete` or `fail`, in that order too, unless `restart` comes first.

    Attributes:
        extend_hit: Adds what a disk cache has of a waiting sequence, or returns None until that is known.
    """

    def __init__(self, limits: Limits, speculation: Speculation | None = None) -> None:
        self.limits, self.speculation = limits, speculation
        self.cache_manager = KVCacheManager(limits)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = self.drafted = self.accepted = 0
        self.extend_hit: Callable[[Sequence, Hit], Hit | None] = lambda _, hit: hit
        self._is_isolated_turn = False
        self._last_only_decoded = False  # with no drafts, so an engine that runs ahead has begun the next step

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def room(self) -> int:
        """The most load that new requests may bring it to."""
        return self.limits.max_sequences + self.limits.max_queue

    @property
    def outgrown(self) -> list[Sequence]:
        """Those that the stages have had too little room for, since a restart."""
        return [each for each in self.waiting if len(each.tokens) > self.limits.kv_tokens]

    def add(self, sequences: list[Sequence]) -> None:
        self.waiting.extend(sequences)

    def withdraw(self, sequence: Sequence) -> None:
        """Give up a waiting sequence, for another scheduler to take."""
        self.waiting.remove(sequence)

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        """End a sequence early. It gets no more progress."""
        if sequence.finished:
            return
        if sequence in self.cache_manager:
            self._retire(sequence, keep_cache=keep_cache)
        else:
            sequence.finished, sequence.awaited = True, None
            self.waiting.remove(sequence)

    def restart(self, limits: Limits) -> None:
        """Forget every cache and every plan in flight. The running sequences will be replayed, oldest first."""
        while self.running:
            self._requeue(self.running.pop())
        self.limits, self.cache_manager = limits, KVCacheManager(limits)

    def release_idle(self) -> tuple[str, ...]:
        """With nothing running, give up every cache, and return the releases that the stages must be sent."""
        for sequence in list(self.cache_manager):
            self.cache_manager.release(sequence)
        self.cache_manager.begin_step()
        return self.cache_manager.take_changes()[1]

    def schedule(self) -> Plan | None:
        """Plan the next step, or return None if nothing can be done until a plan returns or a sequence arrives."""
        self.cache_manager.begin_step()
        decoding, chunks = self._choose()
        drafts = self._drafts(decoding, chunks)
        rows, tokens = [], []
        for sequence in decoding:
            tokens.append(sequence.tokens[-1])
            if sequence in drafts:
                rows.append(self._row(sequence, sequence.cached, 1, drafts[sequence]))
                tokens += drafts[sequence]
            else:
                rows.append(sequence.plain_row() or self._row(sequence, sequence.cached, 1, None))
        for sequence, start, length in chunks:
            rows.append(self._row(sequence, start, length, None))
            tokens += sequence.tokens[start : start + length]
        forks, releases = self.cache_manager.take_changes()
        if not (rows or forks or releases):
            return None
        if rows:
            self._last_only_decoded = not (drafts or chunks)
        to_draft = frozenset(each.id for each in drafts if each.drafter and each.drafter.asks_model)
        return Plan((*decoding, *(each for each, _, _ in chunks)), tuple(rows), tokens, forks, releases, to_draft)

    def complete(self, sequence: Sequence, row: Row, output: RowOutput) -> None:
        """Take one row of a plan that has come back."""
        if output.error is not None:
            self._fail_row(sequence, row, EngineError(output.error), was_shared=False)
            return
        if row.save is not None:
            self.cache_manager.settle(row.save, is_saved=True)
        if not sequence.finished and row.sequence_id == sequence.id:
            try:
                self._advance(sequence, row, output)
            except Exception as error:  # such as a grammar that allows nothing more
                self.stop(sequence, keep_cache=isinstance(error, RequestError))
                sequence.notify(Progress(error=error))

    def end_import(self, sequence: Sequence, *, is_whole: bool) -> None:
        """Let a sequence go on from what was imported for it, or else wait to be admitted anew."""
        sequence.is_importing = False
        if sequence.finished:
            return
        if is_whole:
            sequence.cached = sequence.reach = sequence.planned
            sequence.origins += ("disk",)
            sequence.reused = sequence.cached if sequence.reused is None else sequence.reused
        else:
            self.running.remove(sequence)
            self.cache_manager.release(sequence)
            sequence.rename()
            self._requeue(sequence)

    def fail(self, plan: Plan, error: Exception) -> None:
        """A step has raised. If it had several rows, each is tried again alone."""
        for sequence, row in zip(plan.sequences, plan.rows, strict=True):
            self._fail_row(sequence, row, error, was_shared=len(plan.rows) > 1)

    def _fail_row(self, sequence: Sequence, row: Row, error: Exception, *, was_shared: bool) -> None:
        """A sequence ends only for a fault of its own: not one that may have come with its step or its cache."""
        manager = self.cache_manager
        if row.save is not None:
            manager.settle(row.save, is_saved=False)
        if row.sequence_id != sequence.id or sequence not in manager:
            return
        if sequence.finished:  # stopped in flight, and its cache can no longer be trusted
            manager.release(sequence)
        elif was_shared or sequence.origins:
            manager.distrust(() if was_shared else sequence.origins)
            self.running.remove(sequence)
            manager.release(sequence)
            sequence.isolate(row.start + row.length - row.drafts)
            self._requeue(sequence)
        else:
            self._retire(sequence, keep_cache=False)
            sequence.notify(Progress(error=error))

    def _choose(self) -> tuple[list[Sequence], list[tuple[Sequence, int, int]]]:
        """Return the next step's decoding sequences and prompt chunks. Isolated sequences get every other step."""
        preemptions = self.preemptions
        ready = self._make_room()
        if isolated := [each for each in ready if each.isolated_until]:
            self._is_isolated_turn = not self._is_isolated_turn
            if self._is_isolated_turn:
                return [], self._chunk_alone(isolated[0])
            ready = [each for each in ready if not each.isolated_until]
        # An equal share for each batch in flight keeps every stage busy.
        decoding = [each for each in ready if len(each.tokens) - each.cached == 1]
        prompts = [(each, each.cached) for each in ready if each.uncached > 1] if len(decoding) < len(ready) else []
        del decoding[-(-len(self.running) // self.limits.depth) :]
        chunks = []
        if prompts or self.waiting:
            budget = self._prompt_budget()
            admitted = self._admit(-(-budget // 2)) if self.waiting and self.preemptions == preemptions else []
            isolated += [each for each, _ in admitted if each.isolated_until]
            admitted = [(each, start) for each, start in admitted if not each.isolated_until]
            chunks = self._chunks([*prompts, *admitted], len(admitted), budget)
        if decoding or chunks:
            return decoding, chunks
        # A prompt's next chunk may be sent before the last has come back, so that one prompt keeps every stage busy.
        # It travels alone: if the chunk before it fails, this one must too, and no other sequence should.
        ahead = (each for each in self.running if each.cached < each.planned < len(each.tokens))
        lone = isolated[0] if isolated else next((each for each in ahead if not each.is_importing), None)
        return [], [] if lone is None else self._chunk_alone(lone)

    def _prompt_budget(self) -> int:
        return prefill.prompt_budget(self.limits, sum([len(each.tokens) > each.prompt_length for each in self.running]))

    def _chunk_alone(self, sequence: Sequence) -> list[tuple[Sequence, int, int]]:
        return self._chunks([(sequence, sequence.planned)], 0, self._prompt_budget())

    def _chunks(
        self, prompts: list[tuple[Sequence, int]], newcomers: int, budget: int
    ) -> list[tuple[Sequence, int, int]]:
        """Return the start and the length of each prompt's row. A row ends where a snapshot is due."""
        ends = [min((len(each.tokens), *(at for at in each.snapshot_at if at > start))) for each, start in prompts]
        needs = [end - start for end, (_, start) in zip(ends, prompts, strict=True)]
        grants = prefill.pack(budget, needs) if self.limits.whole_prompts else prefill.share(budget, needs, newcomers)
        return [(each, start, length) for (each, start), length in zip(prompts, grants, strict=True) if length]

    def _make_room(self) -> list[Sequence]:
        """Return the running sequences that can step. The youngest give way, so the oldest always progresses."""
        ready = [sequence for sequence in self.running if sequence.planned <= sequence.cached]
        if self.cache_manager.grow(ready):
            return ready
        ready = []
        for sequence in self.running:  # the list shrinks only from its end
            if sequence.in_flight:
                continue
            while not (fits := self.cache_manager.grow([sequence])):
                youngest = self.running[-1]
                if youngest.in_flight:
                    break
                self.cache_manager.release(self.running.pop())
                self._requeue(youngest)
                self.preemptions += 1
                if youngest is sequence:
                    break
            if fits:
                ready.append(sequence)
        return ready

    def _requeue(self, sequence: Sequence) -> None:
        sequence.forget_cache()
        self.waiting.appendleft(sequence)

    def _admit(self, most: int) -> list[tuple[Sequence, int]]:
        """Start waiting sequences, each with the number of tokens that a fork supplies, until one does not fit.

        One that waits for another's prefill, or is `outgrown`, keeps its place and holds up nobody.
        """
        admitted: list[tuple[Sequence, int]] = []
        place = 0
        while place < len(self.waiting) and len(admitted) < most and len(self.running) < self.limits.max_sequences:
            is_outgrown = len((sequence := self.waiting[place]).tokens) > self.limits.kv_tokens
            hit = None if is_outgrown else self.cache_manager.look_up(sequence)
            if hit is None or (hit := self.extend_hit(sequence, hit)) is None:
                place += 1
            elif (start := self.cache_manager.admit(sequence, hit, _HEADROOM * len(self.running))) is None:
                break
            else:
                del self.waiting[place]
                self.running.append(sequence)
                if hit.stored:
                    sequence.is_importing, sequence.planned = True, hit.stored
                else:
                    admitted.append((sequence, start))
                    sequence.reused = start if sequence.reused is None else sequence.reused
        return admitted

    def _drafts(self, decoding: list[Sequence], chunks: list[tuple[Sequence, int, int]]) -> dict[Sequence, list[int]]:
        """Draft for the decoding rows, in room that no running sequence is about to need."""
        limits, manager, drafts = self.limits, self.cache_manager, {}
        if self.speculation is None or limits.draft_cost is None or len(decoding) + len(chunks) > limits.draft_rows:
            return {}
        load = Load(len(decoding), len(decoding) + sum(length for _, _, length in chunks), limits.draft_cost)
        spare = limits.kv_tokens - manager.usage.running_tokens - MAX_DRAFTS * (len(self.running) - 1)
        room, indexed = min(spare, limits.prefill_chunk - load.positions), 0
        gain = 0.0
        for sequence in decoding if load.has_room_for_drafts else ():
            steering, length = sequence.steering, len(sequence.tokens)
            if (steering and not (steering.advances and limits.steered_drafts)) or length - 1 in sequence.snapshot_at:
                continue
            cost = load.cost * (1 if limits.cache.is_trimmable(length + MAX_DRAFTS) else _COST_WITH_SNAPSHOTS)
            own_load = Load(load.rows, load.positions, cost, limits.context_cost * length)
            if sequence.drafter is None:
                if indexed >= _INDEXED_A_STEP:
                    continue
                sequence.drafter, indexed = Drafter(sequence.tokens, self.speculation), indexed + length
            draft = sequence.drafter.draft(own_load, min(room, sequence.max_length - length - 1))
            if draft and (limits.runs_ahead or self._reserve(sequence, draft)):
                drafts[sequence], room, gain = draft, room - len(draft), gain + sequence.drafter.gain
        if not limits.runs_ahead:
            return drafts
        # These pay together or not at all, so nothing was reserved for them yet.
        pays = beats_run_ahead(gain, len(decoding), is_under_way=self._last_only_decoded)
        return {sequence: draft for sequence, draft in drafts.items() if pays and self._reserve(sequence, draft)}

    def _reserve(self, sequence: Sequence, draft: list[int]) -> bool:
        """Make room for a draft, with a snapshot to go back to if the cache cannot be cut there."""
        manager, cached = self.cache_manager, sequence.cached
        can_rewind = self.limits.cache.is_trimmable(len(sequence.tokens) + MAX_DRAFTS)
        return manager.grow([sequence], len(draft)) and (
            can_rewind or bool(cached and manager.save(sequence, cached, for_drafts=True))
        )

    def _row(self, sequence: Sequence, start: int, length: int, draft: list[int] | None) -> Row:
        end, drafts, restore, save = start + length, 0, None, None
        if draft:
            drafts, save = len(draft), sequence.restore
        elif sequence.restore is not None:
            restore = self.cache_manager.take_restore(sequence)
        if start in sequence.snapshot_at:
            save = self.cache_manager.save(sequence, start)
        sequence.planned = sequence.reach = end + drafts
        samples = end == len(sequence.tokens) and sequence.finish_reason is None
        sampler = NumpySampler(sequence.settings, end, sequence.steering) if samples else None
        targets: tuple[int, ...] = ()
        if sequence.prompt_logprobs is not None and min(end, sequence.prompt_length - 1) > sequence.scored:
            targets = tuple(sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)])
        alternatives = (sequence.prompt_logprobs or 0) if targets else 0
        if pooled := sequence.unpooled:
            pooled = range(max(pooled.start, start), min(pooled.stop, end))
        return Row(
            sequence.id,
            start,
            length + drafts,
            sampler,
            targets,
            sequence.logprobs,
            alternatives,
            drafts,
            restore,
            save,
            pooled,
            sequence.second_segment,
        )

    def _advance(self, sequence: Sequence, row: Row, output: RowOutput) -> None:
        sequence.cached = row.start + row.length - row.drafts
        is_through = sequence.cached == len(sequence.tokens)
        if sequence.cached >= sequence.isolated_until:
            sequence.isolated_until = 0
        if row.targets:  # a replay may score some positions again
            output = replace(output, scores=output.scores[sequence.scored - row.start :])
            sequence.scored += len(output.scores)
        if output.pooled is not None:
            sequence.pool(row.pooled, output.pooled)
        if row.drafts:
            self._settle_drafts(sequence, row, len(output.tokens) - 1)
        reason: FinishReason | None = None
        end_logprob = None
        if not sequence.end_ids.isdisjoint(output.tokens):
            end = next(index for index, token in enumerate(output.tokens) if token in sequence.end_ids)
            reason, end_logprob = "stop", next(iter(output.logprobs[end:]), None)
            output = RowOutput(output.tokens[:end], output.logprobs[:end], output.scores)
            sequence.tokens += output.tokens
            sequence.cached = min(sequence.cached, len(sequence.tokens))
        elif is_through:
            reason = sequence.extend(output.tokens)
        if reason:
            self._retire(sequence, keep_cache=True)
        if reason or output.tokens or output.scores:
            sequence.notify(Progress(output, reason, None, end_logprob))

    def _settle_drafts(self, sequence: Sequence, row: Row, accepted: int) -> None:
        if sequence.drafter is not None:
            sequence.drafter.learn(row.drafts, accepted)
        self.drafted, self.accepted = self.drafted + row.drafts, self.accepted + accepted
        if row.save is not None and accepted < row.drafts:  # its next row goes back to that snapshot
            sequence.planned = sequence.cached = row.start
        else:
            self.cache_manager.accept_drafts(sequence)
            sequence.planned = sequence.cached = sequence.cached + accepted

    def _retire(self, sequence: Sequence, *, keep_cache: bool) -> None:
        # A row may still be in flight. Its release follows it down the pipeline, and forks take only `cached`.
        sequence.finished, sequence.drafter, sequence.logits_state, sequence.last_row = True, None, None, None
        sequence.end_ids = frozenset()  # the request's may be many, and an idle sequence is kept for long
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
