"""Turns a function of sizes into straight-line code, so that planning a new shape takes microseconds.

Planning is ordinary Python, and slow. So it is run once on `Symbol`s, which behave as the integers that they stand for
and record the arithmetic that is done with them. Wherever the function branches on one, the trace gets a guard. The
arithmetic and the guards are then compiled into a Python function. For any other sizes that pass the guards, it returns
what the original would have returned. Sizes that fail a guard are traced in their turn, and the new code is hung from
that guard, so the traces form a tree.

Any use of a symbol gives the right result, but some uses give many traces. Using one as a key, an index or the bound
of a range adds a guard on its exact value. `min` and `max` add a guard on the order: use those of `integers` instead.
"""

import collections
import functools
import inspect
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

MAX_TRACES = 512  # of one function, after which it starts afresh

P = ParamSpec("P")
T = TypeVar("T")
Sizes = Sequence[Sequence[int]]

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
OPERATORS |= {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}


def _method(sign: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        return _binary(self.trace, sign, other, self) if reflected else _binary(self.trace, sign, self, other)

    return method


class Symbol:
    """A value that depends on the sizes. Its code is `form`, filled in with the code of its `parts`."""

    __slots__ = ("form", "least", "name", "parts", "trace", "value")

    def __init__(self, trace: "Trace", form: str, parts: Sequence[Any], value: Any, least: float) -> None:
        self.trace, self.form, self.parts, self.name = trace, form, parts, f"v{len(trace.symbols)}"
        self.value = value  # for the sizes that are being traced
        self.least = least  # for all sizes that pass the guards so far. It settles many branches without a guard.

    __add__, __sub__, __mul__, __floordiv__, __mod__ = (_method(sign) for sign in ("+", "-", "*", "//", "%"))
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rmod__ = (_method(x, True) for x in ("+", "-", "*", "//", "%"))
    __lt__, __le__, __gt__, __ge__ = _method("<"), _method("<="), _method("<", True), _method("<=", True)
    __eq__, __ne__ = _method("=="), _method("!=")

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self.least >= 0 else self.trace.symbol("abs({})", (self,), abs(self.value), 0)

    def __bool__(self) -> bool:
        truth = bool(self.value)
        if self.least <= 0:
            self.trace.guard(self if truth else self.trace.symbol("not {}", (self,), True), not truth, truth)
        return truth

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __format__(self, style: str) -> str:
        return format(fixed(self), style)

    def __repr__(self) -> str:
        return repr(fixed(self))


def fixed(value: T) -> T:
    """The plain value of what may be a symbol. The rest of the trace then serves that value alone."""
    if not isinstance(value, Symbol):
        return value
    value.trace.guard(value.trace.symbol("{} == {}", (value, value.value), True), value, value.value)
    return cast(T, value.value)


def unguarded(value: T) -> T:
    """The plain value of what may be a symbol, for a use that does not reach the traced function's result."""
    return cast(T, _value(value))


def where(condition: Any, chosen: T, otherwise: T) -> T:
    """`chosen if condition else otherwise`, without a guard."""
    if not isinstance(condition, Symbol):
        return chosen if condition else otherwise
    trace, least = condition.trace, min(_least(chosen), _least(otherwise))
    parts = trace.lifted(chosen), condition, trace.lifted(otherwise)
    return cast(T, trace.symbol("{} if {} else {}", parts, _value(parts[0 if condition.value else 2]), least))


def opaque(function: Callable[P, T]) -> Callable[P, T]:
    """A function that a trace calls, and does not look into. It must be pure, and is called without keywords.

    Its arguments may hold symbols inside tuples. Its result is a symbol, or a named tuple of symbols.
    """

    @functools.wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        if (trace := _trace_of(arguments)) is None:
            return function(*arguments)  # type: ignore[call-arg]
        parts = [*map(trace.lifted, arguments)]
        value = function(*map(_value, parts))  # type: ignore[call-arg]
        result = trace.symbol(f"{{}}({', '.join(['{}'] * len(parts))})", (function, *parts), value)
        return _by_fields(result)

    return cast(Callable[P, T], call)


def folded(function: Callable[P, T]) -> Callable[P, T]:
    """Arithmetic that is opaque only because a cache is quicker. A trace for another language looks into it."""
    hidden, plain = opaque(function), inspect.unwrap(function)

    @functools.wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        trace = _trace_of(arguments)
        return (plain if trace and trace.unfolds else hidden)(*arguments)  # type: ignore[call-arg]

    return cast(Callable[P, T], call)


def _by_fields(symbol: Symbol) -> Any:
    if not hasattr(symbol.value, "_fields"):
        return symbol
    fields = (symbol.trace.symbol("{}[{}]", (symbol, index), item) for index, item in enumerate(symbol.value))
    return symbol.value._make(map(_by_fields, fields))


class Traces:
    """All that has been traced of one function. Any number of threads may share it."""

    def __init__(self) -> None:
        self.count = 0
        self.run: Callable[[Sizes], Any] = lambda sizes: None  # the function's result, or None if no trace serves
        self._root: _Branch | None = None
        self._lock = threading.Lock()

    def add(self, function: Callable[[Sizes], T], sizes: Sizes) -> T:
        """Traces `function`, which may return tuples of symbols. It must depend on nothing but the sizes."""
        trace = Trace()
        inputs = [[trace.symbol(f"#{row}.{i}", (), x) for i, x in enumerate(xs)] for row, xs in enumerate(sizes)]
        result = trace.lifted(function([tuple(map(trace.classified, symbols)) for symbols in inputs]))
        with self._lock:
            if self._root is None or self.count >= MAX_TRACES:
                self._root, self.count = _Branch(trace, 0, inputs, result), 1
                self.run = self._root.run
            else:
                self.count += self._root.graft(trace, inputs, result)
            return cast(T, self.run(sizes))


class _Guard(NamedTuple):
    test: Symbol  # true where the sizes take the same branch
    subject: Any  # which other branch they take, where they do not
    outcome: Any  # and which one this trace took


class Trace:
    def __init__(self, unfolds: bool = False) -> None:
        self.unfolds = unfolds
        self.symbols: dict[object, Symbol] = {}
        self.guards: dict[str, _Guard] = {}

    def symbol(self, form: str, parts: Sequence[Any], value: Any, least: float = -math.inf) -> Symbol:
        """The same code always gives the same symbol, so it is computed once and guarded once."""
        key = form, *[repr(x) if type(x) is int else id(x) for x in parts]
        if key not in self.symbols:
            self.symbols[key] = Symbol(self, form, parts, value, least)
        return self.symbols[key]

    def guard(self, test: Symbol, subject: Any, outcome: Any) -> None:
        self.guards.setdefault(test.name, _Guard(test, subject, outcome))

    def classified(self, size: Symbol) -> Any:
        """Sizes of 0 and 1 are special nearly everywhere, so they become constants. Others get a lower bound."""
        kind = self.symbol("max(-1, min({}, 2))", (size,), max(-1, min(size.value, 2)))
        test = {-1: "{} < 0", 0: "{} == 0", 1: "{} == 1", 2: "{} > 1"}[kind.value]
        self.guard(self.symbol(test, (size,), True), kind, kind.value)
        size.least = 2 if kind.value == 2 else size.least
        return kind.value if kind.value in (0, 1) else size

    def lifted(self, value: Any) -> Any:
        """A tuple that holds symbols, as a symbol. Anything else is left as it is."""
        if not isinstance(value, tuple):
            return value
        parts = [*map(self.lifted, value)]
        if not any(isinstance(part, Symbol) for part in parts):
            return value
        plain = self.symbol("{}, " * len(parts), parts, tuple(map(_value, parts)))
        if type(value) is tuple:
            return plain
        return self.symbol("{}({}, {})", (new_tuple, type(value), plain), new_tuple(type(value), plain.value))


class _Branch:
    """The code of one trace. The guards before `first` are left out, since only sizes that pass them get here."""

    def __init__(self, trace: Trace, first: int, inputs: Sequence[Sequence[Symbol]], result: Any) -> None:
        guards = [*trace.guards.values()]
        self._outcomes = [guard.outcome for guard in guards]
        self._others: dict[tuple[int, Any], _Branch] = {}  # by the guard that fails, and its outcome
        self.run = _compiled(inputs, dict(list(enumerate(guards))[first:]), result, self._leave)

    def graft(self, trace: Trace, inputs: Sequence[Sequence[Symbol]], result: Any) -> bool:
        """Hangs a trace from the guard where it leaves this one. False if another thread has just done the same."""
        for index, (own, guard) in enumerate(zip(self._outcomes, trace.guards.values(), strict=False)):
            if guard.outcome != own:
                if other := self._others.get((index, guard.outcome)):
                    return other.graft(trace, inputs, result)
                self._others[index, guard.outcome] = _Branch(trace, index + 1, inputs, result)
                return True
        return False

    def _leave(self, index: int, outcome: Any, sizes: Sizes) -> Any:
        other = self._others.get((index, outcome))
        return other and other.run(sizes)


def _compiled(
    inputs: Sequence[Sequence[Symbol]], guards: dict[int, _Guard], result: Any, leave: Callable[..., Any]
) -> Callable[[Sizes], Any]:
    """Each value is computed just before its first use, so sizes that fail a guard pay for little else.

    The source holds only our own forms, names and integers. Every other value is passed in by reference.
    """
    uses, constants = collections.Counter[str](), {"leave": leave}
    assigned = {symbol.name for row in inputs for symbol in row}
    lines = ["".join(f"[{', '.join(symbol.name for symbol in row)}], " for row in inputs) + "= sizes"]

    def count(value: Any) -> None:
        if isinstance(value, Symbol):
            uses[value.name] += 1
            for part in value.parts if uses[value.name] == 1 else ():
                count(part)

    def code(value: Any) -> str:
        if type(value) in (int, bool):
            return f"({value})"
        if not isinstance(value, Symbol):
            constants[name := f"c{id(value)}"] = value
            return name
        if value.name not in assigned:
            text = value.form.format(*map(code, value.parts))
            if uses[value.name] == 1:
                return f"({text})"
            lines.append(f"{value.name} = {text}")
            assigned.add(value.name)
        return value.name

    for value in (*(part for test, subject, _ in guards.values() for part in (test, subject)), result):
        count(value)
    for index, (test, subject, _) in guards.items():
        lines.append(f"if not {code(test)}: return leave({index}, {code(subject)}, sizes)")
    lines.append(f"return {code(result)}")
    exec(compile("def run(sizes):\n    " + "\n    ".join(lines), "<traced plan>", "exec"), constants)
    return constants.pop("run")


def _binary(trace: Trace, sign: str, x: Any, y: Any) -> Any:
    """`x sign y`, where at least one is a symbol. What is the same for all sizes is worked out here, once."""
    left, right = (None if isinstance(side, Symbol) else side for side in (x, y))  # the one that is a constant
    value, (least_x, least_y) = OPERATORS[sign](_value(x), _value(y)), (_least(x), _least(y))
    if sign in ("<", "<=", "==", "!="):
        settled = x is y or (right is not None and least_x > right) or (left is not None and least_y > left)
        return value if settled else trace.symbol(f"{{}} {sign} {{}}", (x, y), value, 0)
    if (sign, right) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return x
    if (sign, left) in (("+", 0), ("*", 1)):
        return y
    if (sign, right) in (("*", 0), ("%", 1)) or (sign, left) == ("*", 0):
        return 0
    least = -math.inf
    if sign == "+" or (sign == "-" and right is not None):
        least = OPERATORS[sign](least_x, least_y)
    elif least_x >= 0 and least_y >= 0 and sign != "-":
        least = OPERATORS[sign](least_x, least_y) if sign == "*" or (sign == "//" and right) else 0
    return trace.symbol(f"{{}} {sign} {{}}", (x, y), value, least)


def _value(value: Any) -> Any:
    return value.value if isinstance(value, Symbol) else value


def _least(value: Any) -> float:
    return value.least if isinstance(value, Symbol) else value if isinstance(value, int) else -math.inf


def _trace_of(values: tuple[Any, ...]) -> Trace | None:
    for value in values:
        if isinstance(value, Symbol):
            return value.trace
        if isinstance(value, tuple) and (trace := _trace_of(value)):
            return trace
    return None


new_tuple = tuple.__new__
