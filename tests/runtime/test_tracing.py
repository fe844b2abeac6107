"""Traced code gives what the function gives, for sizes other than those that were traced."""

import itertools
import random
from typing import NamedTuple

import pytest

from runtime import tracing
from runtime.integers import bucket, ceil_div, gcd, maximum, minimum
from runtime.tracing import Traces, fixed, opaque, where


class Pair(NamedTuple):
    low: int
    high: int


@opaque
def ordered(pair):
    return Pair(*sorted(pair))


def branching(x, y):
    return (x - y if x > y else "even" if x % 2 == 0 else -y), bool(x and y)


def branch_free(x, y):
    return ceil_div(x, 8) * maximum(x, y) - minimum(x, 3), where(x == y, (x, 1), (2, y)), gcd(x, y), abs(x - y)


def indexing(x, y):
    return "abc"[x % 3], {0: y}.get(fixed(x // 16), 7), f"{y // 10:02}"


def nested(x, y):
    pair = ordered((x, y))
    return Pair(pair.high - pair.low, 5), (pair, "tail")


def served(traces, function, x, y):
    sizes = [(x,), (), (y,)]
    return traces.run(sizes) or traces.add(lambda sizes: function(sizes[0][0], sizes[2][0]), sizes)


@pytest.mark.parametrize("function", [branching, branch_free, indexing, nested])
def test_traces_agree_with_the_function_in_any_order(function):
    traces, pairs = Traces(), [*itertools.product(range(-3, 40), repeat=2)]
    for pair in random.Random(0).sample(pairs, len(pairs)):
        assert repr(served(traces, function, *pair)) == repr(function(*pair))


def random_expression(draw, depth):
    if not depth:
        return draw.choice(["x", "y", "x", "y", "0", "1", "2", "(-1)", "7"])
    a, b, c = (random_expression(draw, draw.randrange(depth)) for _ in "abc")
    forms = [f"({a} {sign} {b})" for sign in ("+", "-", "*", "<", "<=", ">", ">=", "==", "!=")]
    forms += [f"({a} // ({b} or 3))", f"({a} % ({b} or 3))", f"({a} if {b} else {c})", f"where({a}, {b}, {c})"]
    return draw.choice([*forms, f"abs({a})", f"(-{a})", f"min({a}, {b})", f"maximum({a}, {b})"])


def test_what_is_known_of_a_size_never_settles_a_branch_wrongly():
    draw = random.Random(1)
    for _ in range(400):
        source, traces = f"lambda x, y: ({random_expression(draw, 4)},)", Traces()
        function = eval(source)
        for pair in (draw.choices([-5, -1, 0, 1, 2, 3, 8, 50], k=2) for _ in range(25)):
            assert served(traces, function, *pair) == function(*pair), (source, pair)


def test_arithmetic_with_no_branch_is_traced_once():
    traces = Traces()
    for pair in itertools.product(range(2, 30), repeat=2):
        served(traces, branch_free, *pair)
    assert traces.count == 1


def test_a_function_that_raises_leaves_no_trace():
    traces = Traces()
    with pytest.raises(ZeroDivisionError):
        served(traces, lambda x, y: (x // y,), 5, 0)
    assert traces.count == 0


def test_the_traces_of_one_function_are_bounded(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_TRACES", 8)
    traces = Traces()
    for x in range(50):
        assert served(traces, lambda x, y: (fixed(x) + y,), x, 5) == (x + 5,)
        assert traces.count <= 8


@pytest.mark.parametrize(("size", "largest"), [(1, 1), (5, 6), (100, 128), (257, 320), (4096, 4096), (4097, 4352)])
def test_a_bucket_is_named_by_its_largest_size(size, largest):
    assert bucket(size, 64, 5) == bucket(largest, 64, 5) == largest
