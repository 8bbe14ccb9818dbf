"""Chooses which machines form groups. A team is the indexes of a group's machines, or of one that is alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from infercore.partitioning import strategies
from infercore.partitioning.groups import Grouping, exchange_seconds, grouped
from infercore.partitioning.problem import HEAD, Problem, Strategy
from infercore.partitioning.solving import Solution, solve

_Item = TypeVar("_Item")
Team = tuple[int, ...]

_LARGEST_CHOSEN = 8  # each member sends to every other, so a larger group seldom pays
_WORTH_IT = 1.1  # a group ties up more machines, and the gain is only predicted


def chunks(items: Sequence[_Item], size: int) -> list[tuple[_Item, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]


def solve_with_groups(
    problem: Problem, grouping: Grouping, strategy: Strategy, more_tokens: Sequence[int] = ()
) -> Solution | None:
    """Plan with groups of the size that was asked for, as far as the machines allow.

    If none was, the default strategy takes any groups that make an answer clearly faster.
    """

    def solved(teams: Sequence[Team]) -> Solution | None:
        ordered = with_head_first(teams)
        solution = solve(grouped(problem, grouping, ordered), strategy, more_tokens)
        return solution and replace(solution, teams=ordered)

    if grouping.size is not None and grouping.size > 1:
        return next(filter(None, map(solved, _as_asked(grouping, grouping.size, strategy))), None) or solve(
            problem, strategy, more_tokens
        )
    alone = solve(problem, strategy, more_tokens)
    if grouping.size is not None or strategy is not strategies.DEFAULT:
        return alone
    sizes = range(2, min(grouping.max_size, _LARGEST_CHOSEN) + 1)
    found = dict.fromkeys(_fastest(problem, grouping, size) for size in sizes)
    options = (teams for teams in found if len(teams) < len(problem.machines))
    best = min(filter(None, map(solved, options)), key=_seconds, default=None)
    return best if best and (alone is None or _seconds(best) * _WORTH_IT < _seconds(alone)) else alone


def with_head_first(teams: Sequence[Team]) -> tuple[Team, ...]:
    """The first is empty if the head node is in none."""
    return next((team for team in teams if HEAD in team), ()), *(team for team in teams if HEAD not in team)


def _as_asked(grouping: Grouping, size: int, strategy: Strategy) -> Iterator[Sequence[Team]]:
    """Yield teams in the order of the machines: first as few as may do, and last with those that are left over."""
    left, teams = list(range(len(grouping.kinds))), []
    while left:
        team: Team = (left.pop(0),)
        for index in list(left):
            if len(team) < size and _can_join(grouping, team, index):
                team += (index,)
                left.remove(index)
        teams.append(team)
    full = [team for team in teams if len(team) == size]
    if full[1:] and strategy is strategies.DEFAULT:
        yield full[:1]
    if full:
        yield full
    if len(full) < len(teams):
        yield teams


def _fastest(problem: Problem, grouping: Grouping, size: int) -> tuple[Team, ...]:
    """The fastest machine that is left takes in whichever other helps it most, for as long as any does."""
    speeds = [1 / machine.seconds(range(problem.n_layers), last=True) for machine in problem.machines]

    def seconds(team: Team) -> float:
        link = grouping.link_of(team)
        waiting = 2 * problem.n_layers * exchange_seconds(problem, team, link) if link else 0
        return 1 / sum(speeds[index] for index in team) + waiting

    left, teams = sorted(range(len(speeds)), key=lambda index: -speeds[index]), []
    while left:
        team: Team = (left.pop(0),)
        while len(team) < size:
            larger = [tuple(sorted((*team, index))) for index in left if _can_join(grouping, team, index)]
            if not larger or seconds(best := min(larger, key=seconds)) >= seconds(team):
                break
            team, left = best, [index for index in left if index not in best]
        teams.append(team)
    return tuple(teams)


def _can_join(grouping: Grouping, team: Team, index: int) -> bool:
    is_alike = grouping.kinds[index] is not None and grouping.kinds[index] == grouping.kinds[team[0]]
    return is_alike and all((min(index, other), max(index, other)) in grouping.links for other in team)


def _seconds(solution: Solution) -> float:
    return solution.problem.token_seconds(solution.shares)
