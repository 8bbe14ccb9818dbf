"""The strategies, against trying every plan on small clusters, and against what must hold on any."""

import math
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infercore.contract import Costs, LayerCosts
from infercore.partitioning import Link, Machine, Problem, Share
from infercore.partitioning.fitting import fault_in, fitting_order, shortfall
from infercore.partitioning.strategies import latency, ring, throughput

EVERY = pytest.mark.parametrize("strategy", [latency, throughput, ring])
thorough = settings(max_examples=300, deadline=None, derandomize=True, database=None)


@st.composite
def machines(draw):
    table = draw(st.integers(0, 30))
    costs = Costs(
        layer_bytes=draw(st.integers(1, 12)),
        head_bytes=table,
        first_bytes=draw(st.sampled_from([0, table])),
        stage_bytes=draw(st.integers(0, 5)),
        cache_bytes=draw(st.integers(0, 2)),
    )
    costs = replace(costs, tied_bytes=draw(st.sampled_from([0, costs.first_bytes])))
    return Machine(name="m", memory=draw(st.integers(0, 120)), bandwidth=draw(st.integers(1, 100)), costs=costs)


@st.composite
def problems(draw, most_machines, most_layers, *, broken_links=False):
    chosen = draw(st.lists(machines(), min_size=1, max_size=most_machines))
    chance = draw(st.randoms(use_true_random=True))
    links = {
        pair: Link(chance.choice([0.001, 0.1, 2]), chance.choice([1, 100]))
        for pair in permutations(range(len(chosen)), 2)
        if not (broken_links and chance.random() < 0.2)
    }
    layers, tokens = draw(st.integers(1, most_layers)), draw(st.integers(1, 3))
    return Problem(n_layers=layers, machines=chosen, links=links, cache_tokens=tokens, activation_bytes=1)


@st.composite
def unequal_problems(draw, most_machines, most_layers, *, broken_links=False):
    """Its layers differ in every way that they can, and some may not be parted from the one before."""
    problem = draw(problems(most_machines, most_layers, broken_links=broken_links))
    small = st.integers(0, 3)
    layer = st.builds(
        LayerCosts,
        weight_bytes=st.integers(1, 25),
        idle_bytes=small,
        reserved_bytes=small,
        token_bytes=small,
        window=st.sampled_from([None, 2]),
        state_bytes=small,
    )
    layers = st.lists(layer, min_size=problem.n_layers, max_size=problem.n_layers)
    machines = [replace(each, costs=each.costs.with_layers(draw(layers))) for each in problem.machines]
    joined = draw(st.frozensets(st.integers(1, problem.n_layers), max_size=2)) - {problem.n_layers}
    return replace(problem, machines=machines, joined_layers=joined)


def alike(layers, *memories, speeds=None, latency=0.001, **costs):
    machines = [
        Machine(name=f"m{i}", memory=memory, bandwidth=speeds[i] if speeds else 1, costs=Costs(layer_bytes=1, **costs))
        for i, memory in enumerate(memories)
    ]
    links = dict.fromkeys(permutations(range(len(machines)), 2), Link(latency, 1e9))
    return Problem(n_layers=layers, machines=machines, links=links, cache_tokens=1, activation_bytes=1)


def works(problem, shares):
    """The rules of a plan, written apart from the planner's own check."""
    route = [share.machine for share in shares]
    if sum(share.layers for share in shares) != problem.n_layers or len(set(route)) < len(route) or 0 in route[1:]:
        return False
    start = 0
    for share in shares:
        machine, is_first, is_last = problem.machines[share.machine], share is shares[0], share is shares[-1]
        costs = machine.costs
        needed = costs.stage_bytes + share.layers * (costs.layer_bytes + costs.cache_bytes * problem.cache_tokens)
        if costs.layers:
            needed = costs.stage_bytes
            for layer in costs.layers[start : start + share.layers]:
                needed += layer.weight_bytes + layer.reserved_bytes + layer.state_bytes
                needed += layer.token_bytes * min(problem.cache_tokens, layer.window or math.inf)
        needed += is_first * costs.first_bytes + is_last * costs.head_bytes - (len(shares) == 1) * costs.tied_bytes
        if share.layers < 1 or needed > machine.memory or start in problem.joined_layers:
            return False
        start += share.layers
    return all(a == b or (a, b) in problem.links for a, b in pairwise([0, *route, 0]))


def every_plan(problem):
    for count in range(1, len(problem.machines) + 1):
        for route in permutations(range(len(problem.machines)), count):
            for cuts in combinations(range(1, problem.n_layers), count - 1):
                sizes = [end - start for start, end in pairwise([0, *cuts, problem.n_layers])]
                yield list(map(Share, route, sizes))


@pytest.mark.slow
@thorough
@given(problems(4, 7, broken_links=True) | unequal_problems(4, 7, broken_links=True))
def test_small_clusters_get_the_best_plan_there_is(problem):
    verdicts = [(shares, works(problem, shares)) for shares in every_plan(problem)]
    assert all((fault_in(problem, shares) is None) == verdict for shares, verdict in verdicts)
    possible = [shares for shares, verdict in verdicts if verdict]
    for strategy, cost in ((latency, problem.token_seconds), (throughput, problem.step_seconds), (ring, None)):
        shares = strategy(problem)
        assert shares in (possible or [None])
        if possible and cost:
            assert cost(shares) == pytest.approx(min(map(cost, possible)), rel=1e-5)


@pytest.mark.slow
@EVERY
@thorough
@given(problems(12, 40))
def test_a_plan_works_and_is_found_whenever_the_memory_allows(strategy, problem):
    shares = strategy(problem)
    assert (shares is None) == (fitting_order(problem) is None) == (shortfall(problem) > 0)
    assert shares is None or works(problem, shares)


@pytest.mark.slow
@EVERY
@settings(thorough, max_examples=60)
@given(unequal_problems(10, 20))
def test_unequal_layers_that_are_said_to_fit_get_a_plan(strategy, problem):
    shares = strategy(problem)
    assert works(problem, shares) if shares else shortfall(problem) > 0


@thorough
@given(problems(4, 7) | unequal_problems(4, 7))
def test_the_shortfall_is_exactly_what_is_missing(problem):
    def fits_with(extra):
        roomiest = max(problem.machines, key=lambda machine: machine.memory)
        grown = [replace(each, memory=each.memory + extra * (each is roomiest)) for each in problem.machines]
        return any(works(replace(problem, machines=grown), shares) for shares in every_plan(problem))

    missing = shortfall(problem)
    assert fits_with(missing)
    assert missing == 0 or not fits_with(missing - 1)


@pytest.mark.slow
@thorough
@given(problems(6, 12, broken_links=True))
def test_another_machine_never_makes_a_token_slower(problem):
    def seconds(problem):
        return math.inf if (shares := latency(problem)) is None else problem.token_seconds(shares)

    assert seconds(problem) <= seconds(replace(problem, machines=problem.machines[:-1] or problem.machines)) * 1.00001


@EVERY
@pytest.mark.parametrize(("layers", "nodes"), [(7, 2), (10, 3), (2, 5), (126, 64)])
def test_each_layer_runs_exactly_once(strategy, layers, nodes):
    problem = alike(layers, *[-(-layers // nodes)] * nodes)
    assert works(problem, strategy(problem))


def test_a_machine_that_would_not_help_is_left_as_a_spare():
    assert latency(alike(8, 8, 8, 8)) == [Share(0, 8)]
    assert latency(alike(8, 8, 8, speeds=[1, 2])) == [Share(1, 8)]
    assert latency(alike(8, 8, 8, speeds=[1, 2], latency=3)) == [Share(0, 8)]
    assert latency(alike(8, 6, 6)) == [Share(0, 4), Share(1, 4)]


def test_throughput_balances_the_stages_counting_the_head():
    assert throughput(alike(8, 99, 99, head_bytes=2)) == [Share(0, 5), Share(1, 3)]
    assert throughput(alike(8, 99, 99, speeds=[1, 3])) == [Share(0, 2), Share(1, 6)]


def test_a_ring_follows_the_memory():
    assert ring(alike(12, 100, 300, 200)) == [Share(0, 2), Share(2, 4), Share(1, 6)]


def test_stages_are_balanced_by_what_their_layers_read_and_not_by_their_number():
    problem = alike(8, 99, 99)
    costs = Costs(layer_bytes=0).with_layers(LayerCosts(weight_bytes=size) for size in [3, 3, 1, 1, 1, 1, 1, 1])
    problem = replace(problem, machines=[replace(each, costs=costs) for each in problem.machines])
    assert throughput(problem) == [Share(0, 2), Share(1, 6)]
    assert [share.layers for share in throughput(replace(problem, joined_layers=frozenset({1, 2})))] == [3, 5]
