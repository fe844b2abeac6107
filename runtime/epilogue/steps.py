"""Deals the results of a derivative out into programs, each small enough for a kernel's registers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .dialects import Dialect
from .program import Epilogue, Statement
from .source import ProgramError
from .statements import parse
from .tape import Names, Tape, number
from .tree import Node, rotation_of

_MOST_MATRICES = 6  # a step's operands that vary along both axes
_MOST_WAITING = 128  # columns of those, since each one that is rotated waits in registers for a whole period
_ACC = Node("term", text="acc")


@dataclass(frozen=True)
class Step:
    """Its product has the forward pass's shape, unless an operand is named whose length takes the place of M or N."""

    program: str
    outputs: dict[str, str]  # their types
    arrays: tuple[str, ...]  # those that it reads
    rows: str = ""
    columns: str = ""


class Packer:
    """`read` has the operands that stand for some of the tape's values."""

    def __init__(self, tape: Tape, read: Mapping[Node, Node], names: Names, dialect: Dialect) -> None:
        self._tape, self._read, self._names, self._dialect = tape, dict(read), names, dialect

    def steps(self, results: Mapping[Statement, str]) -> Iterator[Step]:
        """`results` have their types. One that is too large for a step gets some of its parts from earlier ones."""
        group: dict[Statement, str] = {}
        for result, dtype in results.items():
            if group and not self._fits([*group, result]):
                yield self._step(group)
                group = {}
            while not group and not self._fits([result]) and (part := self._largest_part(result.value)):
                stored = Statement(Node("element", text=self._names.new("part")), part)
                yield self._step({stored: "fp32"})
                self._read[part] = stored.target
            group[result] = dtype
        yield from [self._step(group)] if group else ()

    def _largest_part(self, value: Node) -> Node | None:
        """Of those that fit, the one that stands for the most operands."""
        inside = self._tape.below([value], self._read) - self._read.keys() - {value}
        counts = {x: len(self._leaves([x])) for x in self._tape.entries if x in inside}
        parts = sorted((x for x, count in counts.items() if count > 1), key=lambda x: -counts[x])
        return next((x for x in parts if self._fits([Statement(Node("element", text="part_"), x)])), None)

    def _leaves(self, values: Sequence[Node]) -> set[Node]:
        found = (self._read.get(x, x) for x in self._tape.below(values, self._read))
        return {x for x in found if x.is_operand or x.op == "block"}

    def _fits(self, results: Sequence[Statement]) -> bool:
        def matrices(values: Sequence[Node]) -> int:
            return sum(x.axes() >= {"m", "n"} for x in self._leaves(values))

        values = [x.value for x in results]
        entries = (self._tape.entries.get(x) for x in self._tape.below(values, self._read) - self._read.keys())
        rotations = {x.args[0]: rotation[1] for x in entries if x and (rotation := rotation_of(x))}
        most_rotated = max(1, _MOST_WAITING // max(rotations.values(), default=1))
        reads_its_own = {x.text for x in self._leaves(values)} & {x.name for x in results}
        if reads_its_own or matrices(values) > _MOST_MATRICES or matrices([*rotations]) > most_rotated:
            return False
        try:
            return bool(self._program(results))
        except ProgramError:  # it is over one of the language's limits
            return False

    def _step(self, results: Mapping[Statement, str]) -> Step:
        program = self._program([*results])
        return Step(program.text, {x.name: dtype for x, dtype in results.items()}, program.arrays)

    def _program(self, results: Sequence[Statement]) -> Epilogue:
        *before, last = self._tape.written(results, self._read, self._names.taken)
        last = dataclasses.replace(last, value=_ACC if last.value == number(0) else Node("+", (last.value, _ACC)))
        statements = (dataclasses.replace(x, value=x.value.rebuilt(_still_computed)) for x in (*before, last))
        return parse("; ".join(map(str, statements)), self._dialect)


def _still_computed(use: Node) -> Node:
    """`x[n]` beside `x[n + 1]` may have any length. In a step that has only the first, it would have to be N."""
    plain = use.op == "indexed" and all(x.op == "term" for x in use.args)
    return use._replace(args=(*use.args[:-1], Node("+", (use.args[-1], number(0))))) if plain else use
