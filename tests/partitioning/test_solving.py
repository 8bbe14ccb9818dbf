from itertools import permutations

from infercore.cluster.head.layout import Layout
from infercore.contract import Costs
from infercore.partitioning import Link, Machine, Problem, Share
from infercore.partitioning.solving import solve
from infercore.partitioning.strategies import DEFAULT


def solved(*machines):
    """Each is a memory and a speed. Eight layers take 16 with the least cache, and 168 with the most."""
    costs = Costs(layer_bytes=1, cache_bytes=1)
    machines = [Machine(name="m", memory=memory, bandwidth=speed, costs=costs) for memory, speed in machines]
    links = dict.fromkeys(permutations(range(len(machines)), 2), Link(1e-3, 1e9))
    return solve(Problem(n_layers=8, machines=machines, links=links, cache_tokens=1, activation_bytes=1), DEFAULT, [20])


def test_room_for_the_cache_is_taken_where_it_costs_no_speed_and_no_further_machine():
    assert solved((16, 100), (168, 99)).shares == (Share(1, 8),)
    assert solved((16, 100), (168, 90)).shares == (Share(0, 8),)
    assert solved((90, 100), (90, 100)).shares == (Share(0, 8),)


def test_a_running_plan_gives_way_only_to_a_clearly_faster_or_a_roomier_one():
    def improves(new, old):
        return Layout(("new",), solved(new), is_split=False).improves_on(Layout(("old",), solved(old), is_split=False))

    assert improves((16, 110), (16, 100))
    assert improves((168, 98), (16, 100))
    assert not improves((16, 102), (16, 100))
    assert not improves((16, 100), (168, 98))
    assert not improves((168, 90), (16, 100))
