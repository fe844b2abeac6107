"""Finds the traces of a plan that serve some ranges of sizes, and tabulates what the cost model chooses in them.

A trace is arithmetic and guards, which C++ can have as they are. The cost model is not, but it sees only buckets.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy

from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.tracing import OPERATORS, Symbol, Trace, new_tuple

from ..errors import UsageError

MOST_POINTS = 2**18  # of the ranges that are tried at once. If they have more, these are a sample.
MOST_TRACES, MOST_BUCKETS = 200, 60_000
SIZE, FIELD = "shape.", "{}[{}]"  # the start of an input's form, and the form of a choice's field

Ranges = Mapping[str, range]
_FORMS: dict[str, Callable[..., Any]] = {
    "abs({})": abs,
    "not {}": numpy.logical_not,
    "{} if {} else {}": lambda chosen, condition, otherwise: numpy.where(condition, chosen, otherwise),
}
_FUNCTIONS: dict[Any, Any] = {
    math.gcd: lambda *xs: functools.reduce(numpy.gcd, xs),
    int.bit_length: lambda x: numpy.frexp(x)[1],
}


class Case(NamedTuple):
    shape: dict[str, int]  # that it was traced at
    guards: list[Symbol]
    plan: Any


class Choices:
    """What each call of the cost model has returned, by the numbers that it was given."""

    def __init__(self) -> None:
        self.tables: dict[Hashable, dict[tuple[int, ...], Any]] = {}
        self._words: dict[Any, int] = {}

    def number(self, value: Any) -> int:
        """A word, such as a schedule's name, is known by a number."""
        return int(value) if isinstance(value, int) else self._words.setdefault(value, len(self._words))

    def table_of(self, call: Symbol) -> dict[tuple[int, ...], Any]:
        return self.tables.setdefault(identity_of(call), {})

    def look_up(self, call: Symbol, keys: list[tuple[int, ...]]) -> list[Any]:
        table = self.table_of(call)
        if len(table.keys() | keys) > MOST_BUCKETS:
            raise UsageError(
                f"these ranges have over {MOST_BUCKETS:,} buckets, and the cost model is asked about each. Narrow one,"
                " or give a product `schedule: data_parallel`."
            )
        for key in (x for x in keys if x not in table):
            numbers = iter(key)
            table[key] = call.parts[0](*(_filled(x, numbers) for x in call.parts[1:]))
        return [table[key] for key in keys]


def cover(
    plan: Callable[[dict[str, Any]], Any], symbols_of: Callable[[Any], Iterator[Any]], ranges: Ranges, choices: Choices
) -> list[Case]:
    """Samples are drawn until one needs no new trace."""
    cases, random = list[Case](), numpy.random.default_rng(0)
    while True:
        known, left, index = len(cases), _points(ranges, random), 0
        while len(next(iter(left.values()))):
            if index == len(cases):
                cases.append(_traced(plan, ranges, {key: int(x[0]) for key, x in left.items()}))
            if (index := index + 1) > MOST_TRACES:
                raise UsageError(f"these ranges take over {MOST_TRACES} different plans. Narrow one.")
            points = _Points(left, choices)
            for guard in cases[index - 1].guards:
                points.keep(guard)
            for choice in _choices_in(symbols_of(cases[index - 1].plan)):
                points.value(choice)
            left = {key: numpy.delete(x, points.places) for key, x in left.items()}
        if len(cases) == known or is_exhaustive(ranges):
            return cases


def is_exhaustive(ranges: Ranges) -> bool:
    return math.prod(map(len, ranges.values())) <= MOST_POINTS


def is_choice(symbol: Symbol) -> bool:
    """Whether it is what the cost model returns, or a field of that."""
    return symbol.form == FIELD or (symbol.form.startswith("{}(") and symbol.parts[0] not in (*_FUNCTIONS, new_tuple))


def call_and_field(choice: Symbol) -> tuple[Symbol, Callable[[Any], Any]]:
    if choice.form != FIELD:
        return choice, lambda result: result
    call, field = call_and_field(choice.parts[0])
    return call, lambda result: field(result)[choice.parts[1]]


def numbers_of(value: Any) -> list[Symbol]:
    """Those in a tuple, or among a call's arguments, that depend on the sizes."""
    if not isinstance(value, Symbol):
        return []
    return [x for part in value.parts for x in numbers_of(part)] if _is_tuple(value) else [value]


def key_of(call: Symbol) -> list[Symbol]:
    return [x for part in call.parts[1:] for x in numbers_of(part)]


def identity_of(call: Symbol) -> Hashable:
    """Its function, and those of its arguments that are the same at all sizes."""
    return call.parts[0], *(_filled(x, iter(lambda: ..., None)) for x in call.parts[1:])


def _is_tuple(symbol: Symbol) -> bool:
    return symbol.form.endswith(", ") or (bool(symbol.parts) and symbol.parts[0] is new_tuple)


def _filled(value: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(value, Symbol):
        return value
    if not _is_tuple(value):
        return next(numbers)
    parts = tuple(_filled(x, numbers) for x in value.parts)
    return parts[0](*parts[1:]) if parts[0] is new_tuple else parts


def _choices_in(values: Iterator[Any]) -> Iterator[Symbol]:
    seen, waiting = set[str](), [*values]
    while waiting:
        if isinstance(x := waiting.pop(), Symbol) and x.name not in seen:
            seen.add(x.name)
            if is_choice(x):
                yield x
            else:
                waiting += x.parts


def _traced(plan: Callable[[dict[str, Any]], Any], ranges: Ranges, shape: dict[str, int]) -> Case:
    trace = Trace(unfolds=True)
    symbols = {key: trace.symbol(SIZE + key, (), shape[key], x.start) for key, x in ranges.items() if len(x) > 1}
    result = plan(shape | symbols)
    guards = [x for x in trace.guards.values() if not isinstance(x.outcome, Kernel)]  # there is only the one
    return Case(shape, [x.test for x in guards], result)


def _points(ranges: Ranges, random: numpy.random.Generator) -> dict[str, Any]:
    """A sample has each scale of size alike, and many that are round or at an end."""
    if is_exhaustive(ranges):
        grids = numpy.meshgrid(*(numpy.arange(x[-1], x.start - 1, -1) for x in ranges.values()))
        return {key: grid.ravel() for key, grid in zip(ranges, grids, strict=True)}

    def sample(sizes: range) -> Any:
        drawn = numpy.exp(random.uniform(math.log(sizes.start / 1.2), math.log(sizes.stop * 1.2), MOST_POINTS))
        step = random.choice([1, 1, 8, 128], MOST_POINTS)
        return numpy.clip(numpy.where(drawn < step, drawn, drawn // step * step), sizes.start, sizes[-1]).astype("i8")

    return {key: sample(x) for key, x in ranges.items()}


class _Points:
    """Evaluates symbols at many sizes at once."""

    def __init__(self, sizes: Mapping[str, Any], choices: Choices) -> None:
        self._sizes, self._choices, self._values = sizes, choices, dict[str, Any]()
        self._rows: dict[str, list[Any]] = {}  # a call's distinct results, which its values index
        self.places = numpy.arange(len(next(iter(sizes.values()))))

    def keep(self, guard: Symbol) -> None:
        if len(self.places) and not (passed := self.value(guard) != 0).all():
            self.places, self._values = self.places[passed], {name: x[passed] for name, x in self._values.items()}

    def value(self, x: Any) -> Any:
        if not isinstance(x, Symbol):
            return self._choices.number(x)
        if x.name not in self._values:
            with numpy.errstate(divide="ignore"):  # in a branch that is not taken
                self._values[x.name] = self._evaluated(x).astype("i8", copy=False)
        return self._values[x.name]

    def _evaluated(self, x: Symbol) -> Any:
        if x.form.startswith(SIZE):
            return self._sizes[x.form.removeprefix(SIZE)][self.places]
        if is_choice(x):
            call, field = call_and_field(x)
            places = self._results(call)
            return numpy.array([self._choices.number(field(y)) for y in self._rows[call.name]])[places]
        if x.form.startswith("{}("):
            return _FUNCTIONS[x.parts[0]](*map(self.value, x.parts[1:]))
        return (_FORMS.get(x.form) or OPERATORS[x.form.split()[1]])(*map(self.value, x.parts))

    def _results(self, call: Symbol) -> Any:
        if (name := f"{call.name} rows") not in self._values:
            columns, places = [*map(self.value, key_of(call))], numpy.zeros(len(self.places), "i8")
            for column in columns:
                combined = places * (numpy.ptp(column) + 1) + column - column.min() if len(column) else places
                _, first, places = numpy.unique(combined, return_index=True, return_inverse=True)
            keys = [*zip(*(x[first].tolist() for x in columns), strict=True)]
            self._rows[call.name], self._values[name] = self._choices.look_up(call, keys), places
        return self._values[name]
