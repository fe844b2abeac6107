"""Carries the gradients of a program's outputs back through its values, to the sums and the operands."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .program import Epilogue, Statement
from .slopes import ARGUMENTS, GRADIENT, RESULT, Slope, slopes_of
from .tape import Names, Tape, constant_of, number
from .tree import Node, rotation_of

Partials = Callable[[Node], Sequence[Node]]  # of a call of one of a config's functions, for each argument
ZERO = number(0)


class Adjoint(NamedTuple):
    """A gradient, which is 0 wherever its guard is.

    The guard is applied as late as can be. So the branch of a `where` that was not taken gives 0, even if its own
    slope is NaN there.
    """

    value: Node
    guard: Node | None = None


class Forward:
    """A program on a tape."""

    def __init__(self, program: Epilogue) -> None:
        self.program, self.tape = program, Tape()
        self.values: dict[str, Node] = {}  # of each statement's right side
        self.trees: dict[Node, Node] = {}  # each value as the program spells it
        self.starts: dict[str, int] = {}  # how long the tape was after each statement
        for statement in program.statements:
            for tree in statement.value.walk(into_indices=False):
                self.trees.setdefault(self.tape.record(tree, self.values), tree)
            self.values[statement.name] = value = self.tape.record(statement.value, self.values)
            self.starts[statement.name] = len(self.tape.entries)
            if statement.kind == "local":
                self.trees[value] = statement.target
                self.tape.labels.setdefault(value, statement.name)
        self.entries = [*self.tape.entries]

    def made_of(self, leaves: Collection[Node], through_blocks: bool) -> set[Node]:
        """The values that depend on any of these."""
        found = set(leaves)
        for value in self.in_order():
            sources = [self.values[value.text]] * through_blocks if value.op == "block" else self.tape.arguments(value)
            if found.intersection(sources):
                found.add(value)
        return found

    def in_order(self) -> list[Node]:
        """The entries, and the blocks that may be read back among them."""
        order = [*self.entries]
        for statement in reversed(self.program.statements):
            if statement.kind == "block":
                order.insert(self.starts[statement.name], statement.target)
        return order


def as_operand(statement: Statement, name: str) -> Node:
    """An array that has an output's shape. One number for each batch is read as a row of copies."""
    return statement.target._replace(op="column" if statement.kind == "device_scalar" else statement.kind, text=name)


class Sweep:
    """`incoming` names the gradient of each output that has one, and `leaves` are the uses that want one.

    `exact` gives an operand that holds a value to the last bit. `totals` are reductions that the gradients read.
    """

    def __init__(
        self,
        forward: Forward,
        incoming: Mapping[str, str],
        leaves: Collection[Node],
        names: Names,
        exact: Callable[[Node], Node],
        partials: Partials,
    ) -> None:
        self._forward, self._tape, self._names = forward, forward.tape, names
        self._exact, self._partials = exact, partials
        self._live = forward.made_of(leaves, through_blocks=True)
        self._adjoints: dict[Node, Adjoint] = {}
        self.totals: list[Statement] = []

        outputs = forward.program.outputs
        given = {name: as_operand(outputs[name], gradient) for name, gradient in incoming.items()}
        for name in (name for name in given if outputs[name].kind != "block"):
            self._through_output(outputs[name], given[name])
        for value in reversed(forward.in_order()):
            if value.op == "block":
                self._through_block(outputs[value.text], given.get(value.text))
            elif value in self._adjoints:
                self._through_entry(value, self._adjoints[value])

    def gradient(self, value: Node) -> Node | None:
        return self._applied(self._adjoints[value]) if value in self._adjoints else None

    def _through_output(self, output: Statement, gradient: Node) -> None:
        add, x = self._tape.add, self._forward.values[output.name]
        if x not in self._live:
            return
        if output.reduction == "logsumexp":
            gradient = add("*", gradient, add("exp", add("-", x, as_operand(output, output.name))))
        at_peak = None
        if output.reduction in ("max", "min"):
            # Ties share it evenly. The peak is found again, among the very values that it is compared with.
            stored = self._exact(x)
            at_peak = add("==", stored, self._total(output, "peak", output.reduction, stored))
            gradient = add("/", gradient, self._total(output, "ties", "sum", at_peak))
        self._pass(x, Adjoint(gradient, at_peak))

    def _through_block(self, output: Statement, gradient: Node | None) -> None:
        if read_back := self.gradient(output.target):
            total = self._total(output, "back", "sum", read_back)
            gradient = self._tape.add("+", gradient, total) if gradient else total
        if gradient:
            self._through_output(output, gradient)

    def _through_entry(self, entry: Node, adjoint: Adjoint) -> None:
        tape, node = self._tape, self._tape.entries[entry]
        if label := tape.labels.get(entry):
            tape.labels.setdefault(adjoint.value, f"d_{label}")
        if rotation_of(node):  # its transpose is its negative
            rotated = tape.add(node.op, self._applied(adjoint), *node.args[1:])
            self._pass(node.args[0], Adjoint(tape.add("neg", rotated)))
            return
        bound = {GRADIENT: adjoint.value, RESULT: entry, **dict(zip(ARGUMENTS, node.args, strict=False))}
        for x, slope in zip(node.args, self._slopes(node), strict=False):
            if slope and x in self._live:
                guard = self._both(adjoint.guard, slope.guard and tape.record(slope.guard, bound))
                self._pass(x, Adjoint(tape.record(slope.value, bound), guard))

    def _slopes(self, node: Node) -> Sequence[Slope | None]:
        if node.op != "own":
            return slopes_of(node.op)
        return [Slope(Node("*", (Node("term", text=GRADIENT), x))) for x in self._partials(node)]

    def _pass(self, value: Node, adjoint: Adjoint) -> None:
        if value not in self._live:
            return
        add = self._tape.add
        if earlier := self._adjoints.get(value):
            if earlier.guard == adjoint.guard:
                adjoint = Adjoint(add("+", earlier.value, adjoint.value), adjoint.guard)
            else:
                either = earlier.guard and adjoint.guard and add("where", earlier.guard, number(1), adjoint.guard)
                adjoint = Adjoint(add("+", self._applied(earlier), self._applied(adjoint)), either)
        self._adjoints[value] = adjoint

    def _both(self, outer: Node | None, inner: Node | None) -> Node | None:
        inner = None if inner and constant_of(inner) else inner
        return self._tape.add("where", outer, inner, ZERO) if outer and inner and outer != inner else outer or inner

    def _applied(self, adjoint: Adjoint) -> Node:
        return self._tape.add("where", adjoint.guard, adjoint.value, ZERO) if adjoint.guard else adjoint.value

    def _total(self, like: Statement, word: str, function: str, value: Node) -> Node:
        """A reduction over the same elements as `like`, read back."""
        target = like.target._replace(text=self._names.new(f"{like.name}_{word}"))
        self.totals.append(dataclasses.replace(like, target=target, value=value, reduction=function))
        return as_operand(like, target.text)
