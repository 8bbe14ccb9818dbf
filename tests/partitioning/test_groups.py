from dataclasses import replace
from itertools import combinations, permutations

import pytest

from infercore.contract import Costs, Group
from infercore.llm import EngineFactory
from infercore.models.slices import divided
from infercore.partitioning import Link, Machine, Problem
from infercore.partitioning.groups import Grouping
from infercore.partitioning.portions import Portions
from infercore.partitioning.strategies import BUILT_IN, DEFAULT
from infercore.partitioning.teams import solve_with_groups

GIB = 2**30
COSTS = Costs(layer_bytes=GIB // 24, exchange_bytes=2304)  # a token takes 50 ms at the usual speed
NEAR, GIGABIT, FAR = Link(3e-5, 1e9), Link(2.5e-4, 1.2e8), Link(2e-3, 1e9)


def planned(link, speeds=(1, 1), memory=None, strategy=DEFAULT, far=(), speeds_together=None, **asked):
    """Return each stage's machines, with their shares."""
    count = len(speeds)
    machines = [
        Machine(name=str(index), memory=int(room * GIB), bandwidth=20 * GIB * speed, costs=COSTS)
        for index, (speed, room) in enumerate(zip(speeds, memory or [4] * count, strict=True))
    ]
    hops = dict.fromkeys(permutations(range(count), 2), link)
    problem = Problem(n_layers=24, machines=machines, links=hops, cache_tokens=1, activation_bytes=8192)
    links = {pair: FAR if set(pair) & set(far) else link for pair in combinations(range(count), 2)}
    settings = {
        "max_size": 32,
        "kinds": ["native"] * count,
        "links": links,
        "speeds": {(0, 1): speeds_together},
    } | asked
    solution = solve_with_groups(problem, Grouping(portions=Portions(24), vocab_size=49152, **settings), strategy)
    teams = solution.teams or [(index,) for index in range(count)]
    stages = [(teams[each.machine], solution.problem.machines[each.machine]) for each in solution.shares]
    return [dict(zip(team, getattr(machine, "shares", [1]), strict=True)) for team, machine in stages]


@pytest.mark.parametrize(("link", "stages"), [(NEAR, [{0: 1, 1: 1}]), (GIGABIT, [{0: 1, 1: 1}]), (FAR, [{0: 1}])])
def test_latency_takes_a_group_only_where_the_links_make_it_faster(link, stages):
    assert planned(link) == stages


def test_a_group_leaves_out_a_machine_that_is_far_or_of_another_kind_or_one_too_many():
    assert planned(NEAR, (1, 1, 1), far=[1]) == [{0: 1, 2: 1}]
    assert planned(NEAR, (1, 1, 1), kinds=[None, "native", "native"]) == [{1: 1, 2: 1}]
    assert planned(NEAR, (1, 1, 1), max_size=2) == [{0: 1, 1: 1}]
    assert planned(NEAR, (1, 1, 1)) == [{0: 1, 1: 1, 2: 1}]


def test_machines_that_slow_each_other_down_are_not_grouped():
    assert planned(NEAR, speeds_together=[10 * GIB] * 2) == [{0: 1}]


def test_no_group_is_chosen_by_another_strategy_or_with_a_size_of_one_or_with_no_link():
    assert planned(NEAR, size=1) == planned(NEAR, links={}) == [{0: 1}]
    for strategy in BUILT_IN[1:]:
        assert planned(NEAR, strategy=strategy) == [{0: 1}, {1: 1}]


def test_shares_follow_speed_as_far_as_memory_allows():
    assert planned(NEAR, (3, 1.5, 0.75), size=3) == [{0: 4, 1: 2, 2: 1}]
    assert planned(NEAR, (1, 0.8), size=2) == [{0: 1, 1: 1}]
    (shares,) = planned(NEAR, (3, 1), memory=(0.4, 4), size=2)
    assert 0.3 < shares[0] / sum(shares.values()) <= 0.4
    assert planned(NEAR, size=2, shares=(5, 2)) == [{0: 5, 1: 2}]


def test_a_group_that_is_asked_for_begins_with_this_machine_however_slow_it_is():
    assert planned(FAR, (1, 1, 9, 9), size=2) == [{0: 1, 1: 1}]


def test_groups_make_a_pipeline_where_one_is_too_small_or_the_strategy_wants_that():
    pairs = [{0: 1, 1: 1}, {2: 1, 3: 1}]
    assert planned(NEAR, (1,) * 4, memory=(0.3,) * 4, size=2) == pairs
    assert planned(NEAR, (1,) * 4, memory=(0.3,) * 4, max_size=2) == pairs
    assert planned(NEAR, (1,) * 4, size=2, strategy=BUILT_IN[1]) == pairs
    assert planned(NEAR, (1,) * 3, memory=(0.4,) * 3, size=2) == [{0: 1, 1: 1}, {2: 1}]


def test_with_too_few_machines_a_smaller_group_stands_in():
    assert planned(NEAR, size=3) == [{0: 1, 1: 1}]


@pytest.mark.parametrize(
    ("count", "shares", "units", "sizes"),
    [
        (32, (1, 1, 1), (), [11, 10, 11]),
        (4, (100, 1, 1), (), [2, 1, 1]),
        (1000, (1, 1), (256,), [512, 488]),
        (256, (1, 1), (256, 32), [128, 128]),
    ],
)
def test_every_member_gets_a_part_in_whole_units(count, shares, units, sizes):
    assert [len(part) for part in divided(count, shares, *units)] == sizes


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "qwen3.5-2b", "qwen3-30b-a3b-6-layers", "gemma-4-26b-a4b-6-layers"])
@pytest.mark.parametrize("shares", [(1, 1), (16, 5, 3)])
def test_the_planner_knows_what_a_slice_takes_on_the_native_engine(request, shape, shares):
    folder = request.config.rootpath / "benchmarks" / "shapes" / shape
    factory = EngineFactory(folder, engine="native", quantize="int4", random_weights=True, max_context=2048)
    whole, layers = factory.create().costs(), factory.whole.layers
    for rank, own in enumerate(Portions(len(layers), factory.model.spec).slices(shares)):
        exact = factory.spec.create(replace(factory.config, group=Group(rank, shares, None))).costs()
        planned_for, taken = (each.stage_memory(layers, len(layers), 2048) for each in (own.of(whole), exact))
        assert taken <= planned_for < 1.15 * taken
