"""Writes a trace's arithmetic and guards as C++."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from cutlass_codegen.runtime.tracing import Symbol

from .ranges import SIZE, Choices, call_and_field, identity_of, is_choice, key_of

_FORMS = {"abs({})": "std::abs({})", "not {}": "!{}", "{} if {} else {}": "{1} ? {0} : {2}"}
_FLOORED = {"{} // {}": "floor_div({}, {})", "{} % {}": "floor_mod({}, {})"}
_FUNCTIONS = {math.gcd: "gcd({{{}}})", int.bit_length: "bit_length({})"}


class Code(NamedTuple):
    """Some C++, with a `{}` for each of its parts: numbers, symbols, or more of these."""

    form: str
    parts: tuple[Any, ...] = ()

    @staticmethod
    def braced(items: Iterable[Any]) -> "Code":
        parts = tuple(items)
        return Code("{{" + ", ".join(["{}"] * len(parts)) + "}}", parts)


def symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from symbols_in(part)


class Tables:
    """One for each field of a choice. A row is a key and then its value, and stands for all keys since the last."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.used = choices, dict[tuple[tuple[int, ...], ...], str]()
        self._rows: dict[Hashable, tuple[tuple[int, ...], ...]] = {}

    def rows(self, choice: Symbol) -> tuple[tuple[int, ...], ...]:
        call, field = call_and_field(choice)
        if (identity := (identity_of(call), *_path(choice))) not in self._rows:
            table = self.choices.table_of(call)
            rows = [(*key, self.choices.number(field(table[key]))) for key in sorted(table)]
            ends = zip(rows, [*(row[-1] for row in rows[1:]), None], strict=True)
            self._rows[identity] = tuple(row for row, following in ends if row[-1] != following)
        return self._rows[identity]

    def name(self, choice: Symbol) -> str:
        whole = choice.parts[0].value if _path(choice) else None
        field = whole._fields[choice.parts[1]] if whole else "choice"
        return self.used.setdefault(self.rows(choice), f"k{field.title().replace('_', '')}{len(self.used)}")


def _path(choice: Symbol) -> list[int]:
    return [*_path(choice.parts[0]), choice.parts[1]] if call_and_field(choice)[0] is not choice else []


class Writer:
    """For one trace. A value that is used twice becomes a line of `lines`, just before its first use."""

    def __init__(self, tables: Tables, everything: Any) -> None:
        self.lines, self._tables = list[str](), tables
        self._uses, self._names, self._constant = collections.Counter[str](), dict[str, str](), dict[str, bool]()
        for symbol in symbols_in(everything):
            self._count(symbol)

    def is_constant(self, x: Any) -> bool:
        if isinstance(x, Symbol) and x.name not in self._constant:
            found = len(self._tables.rows(x)) == 1 if is_choice(x) else x.parts and all(map(self.is_constant, x.parts))
            self._constant[x.name] = bool(found)
        return not isinstance(x, Symbol) or self._constant[x.name]

    def write(self, x: Any, nested: bool = False) -> str:
        if isinstance(x, Code):
            return x.form.format(*map(self.write, x.parts))
        if self.is_constant(x):
            return str(self._tables.choices.number(x.value if isinstance(x, Symbol) else x))
        if x.name not in self._names:
            text, is_operator = self._expression(x)
            if self._uses[x.name] == 1:
                return f"({text})" if nested and is_operator else text
            self._names[x.name] = x.form.removeprefix(SIZE) + "_" if not x.parts else f"v{len(self._names)}"
            self.lines.append(f"const int64_t {self._names[x.name]} = {text};")
        return self._names[x.name]

    def _count(self, x: Any) -> None:
        if not self.is_constant(x):
            self._uses[x.name] += 1 if x.parts else 2  # a size is named, as a 64-bit number
            for part in self._parts(x) if self._uses[x.name] == 1 else ():
                self._count(part)

    @staticmethod
    def _parts(x: Symbol) -> Iterable[Any]:
        return key_of(call_and_field(x)[0]) if is_choice(x) else x.parts[x.form.startswith("{}(") :]

    def _expression(self, x: Symbol) -> tuple[str, bool]:
        parts = [*self._parts(x)]
        if is_choice(x):
            return f"look_up({self._tables.name(x)}, {self.write(Code.braced(parts))})", False
        if x.form.startswith("{}("):
            return _FUNCTIONS[x.parts[0]].format(", ".join(map(self.write, parts))), False
        least = [y.least if isinstance(y, Symbol) else y for y in parts]
        if x.form in _FLOORED and not (least[0] >= 0 and least[1] > 0):
            return _FLOORED[x.form].format(*map(self.write, parts)), False
        texts = [self.write(y, nested=True) for y in parts]
        if x.form in _FORMS and all(map(self.is_constant, parts[::2])):  # or it would be only an int
            texts[0] = f"int64_t({texts[0]})"
        return _FORMS.get(x.form, x.form.replace("//", "/")).format(*texts), True
