"""Random arrivals, cancellations, faults and capacities, with every interleaving chosen by a seed."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pytest

from infercore import Batch, EngineConfig, OverloadedError, Row, RowOutput, SamplerSettings, Shard
from infercore.contract import MemoryPool
from infercore.runtime.plan import Limits
from infercore.runtime.scheduler import Scheduler, check_room
from infercore.runtime.sequence import Sequence
from infercore.runtime.speculation.policy import MAX_DRAFTS, Speculation
from infercore.sampling import NumpySampler
from infercore_dummy import StatefulEngine
from infercore_dummy.recurrent import RecurrentEngine

pytestmark = pytest.mark.slow

SEEDS = 120
WHOLE = Shard("m", 0, 7, 8)
END_IDS = frozenset(b"z")


@dataclass
class Request:
    prompt: list
    sequence: Sequence = None
    progress: list = field(default_factory=list)
    stopped: bool = False


def make_engine(tmp_path, kind, max_sequences, **options):
    settings = {"threads": 1, "free_memory": 0, "max_context": 1000, "cache_dir": tmp_path, "snapshots": True}
    options = {name: str(value) for name, value in options.items() if value is not None}
    return kind(EngineConfig(model_id="m", max_sequences=max_sequences, options=options, **settings))


class Windowed(RecurrentEngine):
    """Like a model with sliding windows, it can be cut anywhere while it is short, and its state grows until then."""

    WINDOW = 30

    def prepare(self, shard):
        able = super().prepare(shard)
        self.pool = MemoryPool(capacity=self._most_states * self.WINDOW, window=self.WINDOW, window_token_size=1)
        self.saved, self._most_states = {}, 10**6
        return replace(able, cache=replace(able.cache, trimmable_length=self.WINDOW, pools=(self.pool,)))

    def save_snapshot(self, sequence_id, name, length):
        self.saved[name] = length
        self.states[name] = self.state_of(self.caches[sequence_id][:length])

    def state_of(self, cache):
        return hash(tuple(map(tuple, cache)))

    def load_snapshot(self, name, sequence_id, length):
        assert self.states[name] == self.state_of(self.caches[sequence_id][:length])

    def _earlier(self, row, cache, layers):
        self.states[row.sequence_id] = None
        return StatefulEngine._earlier(self, row, cache, layers)

    def forward(self, batch, wanted):
        result = super().forward(batch, wanted)
        lengths = [len(self.caches[name]) if name in self.caches else self.saved[name] for name in self.states]
        assert sum(map(self.pool.state_of, lengths)) <= self.pool.capacity
        return result


async def alone(engine, request):
    """What the model says with no scheduler: the tokens, the prompt's scores and the reason for ending."""
    sequence, tokens, cached, scores, reason = request.sequence, list(request.prompt), 0, (), "length"
    while not cached or len(tokens) < sequence.max_length:
        sampler = NumpySampler(sequence.settings, len(tokens)) if len(tokens) < sequence.max_length else None
        row = Row("alone", cached, len(tokens) - cached, sampler, tuple(tokens[cached + 1 :]))
        (output,) = (await engine.step(Batch(WHOLE, (row,), np.array(tokens[cached:])))).outputs
        cached, scores = len(tokens), scores + output.scores
        if END_IDS & set(output.tokens):
            reason = "stop"
            break
        tokens += output.tokens
    return tokens[len(request.prompt) :], [] if sequence.prompt_logprobs is None else list(scores), reason


class World:
    def __init__(self, seed, tmp_path, kind):
        self.random = draw = random.Random(seed)
        cuts = [0, *sorted(draw.sample(range(1, 8), draw.randint(0, 2))), 8]
        self.shards = [Shard("m", start, end - 1, 8) for start, end in pairwise(cuts)]
        kv_tokens, max_sequences = draw.choice([24, 60, 100, 400]), draw.randint(1, 8)
        cache = {"shared_blocks": draw.choice([None, 1, 4]), "spare_sequences": draw.choice([0, 2, 50])}
        cache |= {"kv_tokens": kv_tokens, "states": draw.choice([1, 3, 8, 100])}
        # Each raises if it is ever made to hold more than the limits.
        self.engines = [make_engine(tmp_path, kind, max_sequences, **cache) for _ in self.shards]
        self.limits = Limits(
            kv_tokens=kv_tokens,
            max_sequences=max_sequences,
            max_queue=draw.randint(1, 12),
            prefill_chunk=draw.choice([1, 5, 16, 64]),
            fork=draw.random() < 0.8,
            depth=len(self.shards),
            draft_cost=draw.choice([None, 0.01]),
            draft_rows=8,
            runs_ahead=len(self.shards) == 1 and max_sequences % 2 == 1,
            cache=make_engine(tmp_path, kind, max_sequences, **cache).prepare(self.shards[0]).cache,
        )
        self.scheduler = Scheduler(self.limits, Speculation())
        self.requests, self.flights, self.seen = [], deque(), Counter()
        self.failed, self.oracle = set(), make_engine(tmp_path, kind, 1)
        self.oracle.prepare(WHOLE)

    def arrive(self):
        draw = self.random
        earlier = draw.choice(self.requests).sequence.tokens if self.requests and draw.random() < 0.7 else []
        prompt = earlier[: draw.randint(0, 2 * len(earlier))] + draw.choices(b"ab", k=draw.choice([0, 1, 3, 20]))
        if earlier and draw.random() < 0.3:
            prompt = earlier * 2
        request = Request(prompt[: self.limits.kv_tokens - 1] or [97])
        request.sequence = Sequence(
            id=str(len(self.requests)),
            tokens=list(request.prompt),
            max_length=min(len(request.prompt) + draw.randint(0, 40), self.limits.kv_tokens),
            settings=SamplerSettings(temperature=draw.choice([0, 1]), seed=draw.randrange(3)),
            notify=request.progress.append,
            end_ids=END_IDS,
            prompt_logprobs=draw.choice([None, None, None, 0]),
            breakpoints=tuple(sorted(draw.choices(range(len(request.prompt) + 1), k=draw.randint(0, 2)))),
        )
        try:
            check_room(1, self.scheduler.load, self.scheduler.room)
            self.scheduler.add([request.sequence])
        except OverloadedError:
            self.seen["refusals"] += 1
        else:
            self.requests.append(request)

    def cancel(self):
        if live := [request for request in self.requests if not request.sequence.finished]:
            request = self.random.choice(live)
            request.stopped = True
            self.seen["cancellations in flight"] += request.sequence.in_flight
            self.scheduler.stop(request.sequence, keep_cache=self.random.random() < 0.5)

    def launch(self):
        if len(self.flights) < self.limits.depth and (plan := self.scheduler.schedule()):
            plan = self.with_good_drafts(plan)
            assert sum(row.length for row in plan.rows if row.length > 1) <= self.limits.prefill_chunk
            self.seen["copies"] += sum(fork.source not in plan.releases for fork in plan.forks)
            self.seen["moves"] += sum(fork.source in plan.releases for fork in plan.forks)
            self.seen["snapshots restored"] += sum(row.restore is not None for row in plan.rows)
            self.seen["snapshots for drafts"] += sum(row.save is not None for row in plan.rows if row.drafts)
            started = {row.sequence_id: row for row in plan.rows}
            self.seen["forks with no snapshot"] += sum(started[fork.target].restore is None for fork in plan.forks)
            if any(sequence.isolated_until for sequence in plan.sequences):
                assert (len(plan.rows), plan.forks) == (1, ())
                self.seen["isolated steps"] += 1
            if started.keys() & {row.sequence_id for earlier in self.flights for row in earlier.rows}:
                assert len(plan.rows) == 1
                self.seen["chunks sent ahead"] += 1
            self.flights.append(plan)

    def with_good_drafts(self, plan):
        """Nothing in this model's text predicts it, so most drafts are put right here."""
        tokens, offset = list(plan.tokens), 0
        for sequence, row in zip(plan.sequences, plan.rows, strict=True):
            offset += row.length
            text = list(sequence.tokens)
            for place in range(offset - row.drafts, offset):
                if self.random.random() < 0.2:
                    break
                asked = Batch(WHOLE, (Row("oracle", 0, len(text)),), np.array(text))
                logits = self.oracle.forward(asked, np.array([len(text) - 1]))
                tokens[place] = NumpySampler(sequence.settings, len(text)).sample(logits).item()
                text.append(tokens[place])
        return replace(plan, tokens=tokens)

    async def restart(self):
        """What a cluster does when it loses a node."""
        self.seen["restarts in flight"] += bool(self.flights)
        self.flights.clear()
        self.failed.clear()
        for engine in self.engines:
            for sequence_id in [*engine.caches, *getattr(engine, "states", ())]:
                await engine.release(sequence_id)
        self.scheduler.restart(self.limits)

    async def land(self):
        if not self.flights:
            return
        plan, hidden = self.flights.popleft(), None
        fails_at = self.random.randrange(len(self.shards)) if self.random.random() < 0.01 else len(self.shards)
        if self.failed & {row.sequence_id for row in plan.rows}:  # the chunk before it failed
            fails_at = 0
        for index, (engine, shard) in enumerate(zip(self.engines, self.shards, strict=True)):
            if index < fails_at:
                result = await engine.step(
                    Batch(shard, plan.rows, np.array(plan.tokens), hidden, plan.forks, plan.releases)
                )
                hidden = result.hidden
            else:
                await engine.step(Batch(shard, (), np.array([]), releases=plan.releases))
        if fails_at == len(self.shards):
            for sequence, row, output in zip(plan.sequences, plan.rows, result.outputs, strict=True):
                if is_bad := self.random.random() < 0.003:
                    self.seen["faults of a row"] += 1
                    self.failed.add(row.sequence_id)
                self.scheduler.complete(sequence, row, RowOutput(error="injected") if is_bad else output)
        else:
            self.seen["faults"] += 1
            self.failed |= {row.sequence_id for row in plan.rows}
            self.scheduler.fail(plan, RuntimeError("injected"))

    async def run(self):
        for _ in range(self.random.choice([100, 400])):
            actions = [self.arrive, self.cancel, self.launch, self.land, self.restart]
            (action,) = self.random.choices(actions, [8, 1, 30, 30, 0.3])
            await action() if action in (self.land, self.restart) else action()
        for _ in range(100_000):
            for _ in self.shards:
                self.launch()
            if not self.flights:
                break
            await self.land()
        self.seen["pre-emptions"] += self.scheduler.preemptions
        self.seen["drafts accepted"] += self.scheduler.accepted
        self.seen["drafts rejected"] += self.scheduler.drafted - self.scheduler.accepted


async def check(world, reference):
    scheduler, cache_manager = world.scheduler, world.scheduler.cache_manager
    most_drafts = 0 if world.limits.draft_cost is None else MAX_DRAFTS
    usage, slack = cache_manager.usage, most_drafts + world.limits.cache.block_size - 1
    assert (len(scheduler.running), len(scheduler.waiting), usage.running_tokens) == (0, 0, 0)
    assert usage.tokens <= sum(len(sequence.tokens) + slack for sequence in cache_manager)
    assert world.limits.fork or not usage.tokens
    for engine in world.engines:
        assert len({id(position) for cache in engine.caches.values() for position in cache}) <= usage.tokens
        assert set(getattr(engine, "states", engine.caches)) == {*engine.caches, *cache_manager.snapshots}
        assert set(engine.caches) == {sequence.id for sequence in cache_manager}
        assert all(
            each.cached <= len(engine.caches[each.id]) <= len(each.tokens) + most_drafts for each in cache_manager
        )
    scheduler.release_idle()
    assert (usage.tokens, cache_manager.snapshots, list(cache_manager)) == (0, [], [])
    assert all(
        usage.can_hold(0, [10**6] * (pool.capacity // pool.state_of(10**6))) for pool in world.limits.cache.pools
    )
    for request in world.requests:
        tokens, scores, reason = await alone(reference, request)
        said = [token for progress in request.progress for token in progress.output.tokens]
        scored = [score for progress in request.progress for score in progress.output.scores]
        if request.stopped or request.progress[-1].error:
            assert request.stopped or str(request.progress[-1].error) == "injected"
            assert (said, scored) == (tokens[: len(said)], scores[: len(scored)])
        else:
            assert (said, scored, request.progress[-1].finish_reason) == (tokens, scores, reason)
        assert not any(progress.finish_reason or progress.error for progress in request.progress[:-1])


@pytest.mark.parametrize("kind", [StatefulEngine, RecurrentEngine, Windowed])
async def test_answers_and_accounts_are_right_whatever_happens(tmp_path, kind):
    reference, seen = make_engine(tmp_path, kind, 1), Counter()
    for seed in range(SEEDS):
        world = World(seed, tmp_path, kind)
        try:
            await world.run()
            await check(world, reference)
        except Exception as error:
            pytest.fail(f"Seed {seed} with {world.limits}: {error!r}")
        finally:
            for engine in world.engines:
                await engine.close()
        seen += world.seen
    await reference.close()
    usual = "refusals", "copies", "moves", "faults", "pre-emptions", "drafts accepted", "drafts rejected"
    usual += "faults of a row", "isolated steps"
    if kind is not StatefulEngine:
        usual += "snapshots restored", "snapshots for drafts", "forks with no snapshot"
    for event in (*usual, "cancellations in flight", "chunks sent ahead", "restarts in flight"):
        assert seen[event] > 20, f"Too few {event} to show anything."
