"""Which steps carry drafts for an engine that runs ahead. A script stands in for the model."""

import random
from dataclasses import replace
from itertools import repeat
from types import SimpleNamespace

import pytest

from infercore import Capabilities, RowOutput, SamplerSettings
from infercore.cluster.wire.facts import decode_capabilities, encode_capabilities
from infercore.contract import CacheLayout
from infercore.runtime.pipeline import limits_of
from infercore.runtime.plan import Limits
from infercore.runtime.scheduler import Scheduler
from infercore.runtime.sequence import Sequence
from infercore.runtime.speculation.policy import Load, Speculation, best_length

GPU = Limits(
    kv_tokens=10**6,
    max_sequences=64,
    max_queue=0,
    prefill_chunk=2048,
    fork=True,
    draft_cost=0.005,
    draft_rows=16,
    runs_ahead=True,
)
PROMPT = 100
EDIT = [*range(PROMPT), 900, 901, 902, *range(PROMPT)]


def prose(seed, length=600):
    """Pairs of tokens often recur, and what follows them is chance."""
    return random.Random(seed).choices(range(40), k=length)


def steps(scheduler, *texts):
    """Yield each plan that writes the texts from their prompts. A draft model is always right."""
    for name, text in enumerate(texts):
        settings = SamplerSettings()
        scheduler.add(
            [Sequence(id=str(name), tokens=text[:PROMPT], max_length=len(text), settings=settings, notify=id)]
        )
    while scheduler.load:
        yield (plan := scheduler.schedule())
        offset = 0
        for sequence, row in zip(plan.sequences, plan.rows, strict=True):
            offset += row.length
            right = texts[int(sequence.id)][len(sequence.tokens) :]
            drafts = right[: row.drafts] if sequence.id in plan.to_draft else plan.tokens[offset - row.drafts : offset]
            accepted = next((i for i, draft in enumerate(drafts) if draft != right[i]), row.drafts)
            scheduler.complete(sequence, row, RowOutput(tuple(right[: accepted + 1]) if row.sampler else ()))


def drafts(limits, *texts, **speculation):
    plans = steps(Scheduler(limits, Speculation(**speculation)), *texts)
    return [sum(row.drafts for row in plan.rows) for plan in plans]


def test_only_a_lone_stage_runs_ahead_whether_it_is_here_or_on_a_node():
    stage = SimpleNamespace(capabilities=decode_capabilities(encode_capabilities(Capabilities(runs_ahead=True), ())))
    plain = SimpleNamespace(capabilities=Capabilities())
    assert [limits_of(each, 8, 1, 1).runs_ahead for each in ([stage], [stage] * 2, [plain])] == [True, False, False]


def test_an_edit_has_whole_drafts_once_three_tokens_match():
    assert drafts(GPU, EDIT)[:12] == [0] * 6 + [15] * 6


def test_drafts_are_shorter_where_each_reads_a_dear_context():
    stage = SimpleNamespace(capabilities=decode_capabilities(encode_capabilities(Capabilities(context_cost=0.002), ())))
    dear = replace(GPU, context_cost=limits_of([stage], 8, 1, 1).context_cost)
    assert 1 < max(drafts(dear, EDIT)) < max(drafts(GPU, EDIT))
    assert best_length(repeat(1), Load(1, 1, 0.005, context=1), 15)[0] > 1  # the plain step is dear too
    assert best_length(repeat(0.5), Load(1, 1, 0.005, context=1), 15)[0] == 0


def test_chance_matches_are_seldom_worth_a_pass():
    ahead, waiting = (sum(map(bool, drafts(each, prose(0)))) for each in (GPU, replace(GPU, runs_ahead=False)))
    assert ahead <= 5 < 50 < waiting


def test_one_rows_drafts_must_make_up_for_every_rows_pass():
    def first(rows):
        counts = drafts(GPU, EDIT, *(list(range(1000 * row, 1000 * row + 300)) for row in range(1, rows)))
        return next((index for index, count in enumerate(counts) if count), None)

    assert first(1) < first(4)
    assert first(16) is None


def test_a_weak_match_is_sent_only_while_no_pass_is_under_way():
    assert drafts(GPU, [*range(PROMPT - 1), 5, 6, 900, 901, 902]) == [0, 2, 0, 0]
    assert drafts(GPU, [*range(PROMPT), 5, 6, 900, 901, 902]) == [0] * 5


@pytest.mark.parametrize("cost", [0.05, 0.25])
def test_a_draft_model_gets_going_for_one_sequence(cost):
    assert all(drafts(GPU, list(range(200)), model_cost=cost, model_reach=1000)[1:-1])


def test_drafts_that_are_not_sent_take_no_room_and_no_snapshot():
    scheduler = Scheduler(replace(GPU, cache=CacheLayout(trimmable_length=0)), Speculation())
    for plan in steps(scheduler, [*range(PROMPT), 5, 6, 900, 5, 6, *range(901, 930)]):
        (sequence,), (row,) = plan.sequences, plan.rows
        if sequence.drafter and sequence.drafter.gain:
            held = row.drafts, row.save, sequence.restore, scheduler.cache_manager.usage.running_tokens
            assert held == (0, None, None, len(sequence.tokens))
            return
    pytest.fail("Nothing was drafted.")


def test_a_batch_above_draft_rows_looks_nothing_up():
    plans = steps(Scheduler(GPU, Speculation()), *([row, *EDIT] for row in range(1000, 1017)))
    assert {sequence.drafter for plan in plans for sequence in plan.sequences} == {None}
