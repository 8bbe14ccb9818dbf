import pytest
from hypothesis import given
from hypothesis import strategies as st

from infercore.sampling.dry import dry_penalties


def penalties(tokens, multiplier, base, allowed, breakers=()):
    return dry_penalties(tokens, multiplier, base, allowed, breakers, len(tokens))


@pytest.mark.parametrize(
    ("history", "settings", "breakers", "expected"),
    [
        ("0 1 2 0 1", (1, 1.1, 2), (), {2: 1}),
        ("0 1 3 4 0 1", (1, 1.1, 2), (3,), {}),
        ("0 1 2 2 1 2 3 0 1 2", (0.8, 1.75, 2), (), {2: 1.4, 3: 0.8}),
        ("0 0 0 0 0 0", (0.8, 1.75, 2), (), {0: 4.2875}),
        ("0 3 1 2 4 0 3 1 2", (1, 2, 2), (), {4: 4}),
        ("0 3 1 2 4 0 3 1 2", (1, 2, 2), (3,), {4: 1}),
    ],
)
def test_the_vectors(history, settings, breakers, expected):
    assert penalties(list(map(int, history.split())), *settings, breakers) == pytest.approx(expected)


@given(st.lists(st.integers(0, 3), max_size=40), st.integers(1, 4), st.sets(st.integers(0, 6), max_size=2))
def test_it_agrees_with_trying_every_suffix(tokens, allowed, breakers):
    expected = {}
    for length in range(allowed, len(tokens)):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:] and not breakers & {*tokens[end - length : end + 1]}:
                expected[tokens[end]] = 0.8 * 1.75 ** (length - allowed)
    assert penalties(tokens, 0.8, 1.75, allowed, breakers) == pytest.approx(expected)


@pytest.mark.parametrize("period", [1, 2, 7])
def test_a_long_loop_takes_linear_work_and_has_a_penalty_that_float32_holds(period):
    comparisons = 0

    class Token(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return int(self) == int(other)

    (penalty,) = penalties([Token(i % period) for i in range(3000)], 100, 100, 2).values()
    assert 1e30 < penalty < 1e38
    assert comparisons < 4 * 3000
