"""A program's values as a graph that holds each of them once, and the way back from there to statements."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from .program import Statement
from .tree import Node

_LONGEST_INLINED = 24  # terms and operations


def number(value: float) -> Node:
    digits = Node("number", text=repr(float(abs(value))).removesuffix(".0"))
    return Node("neg", (digits,)) if value < 0 else digits


def constant_of(node: Node) -> float | None:
    if node.op == "neg":
        return (value := constant_of(node.args[0])) and -value
    return float(node.text) if node.op == "number" else None


class Names:
    """Gives out names that a program does not have."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def new(self, wanted: str) -> str:
        numbered = (f"{wanted}{count}" for count in range(2, len(self.taken) + 3))
        name = next(x for x in (wanted, *numbered) if x not in self.taken)
        self.taken.add(name)
        return name


class Tape:
    """A value is a constant, a term, an operand or an entry. An entry is an operation on earlier values."""

    def __init__(self) -> None:
        self.entries: dict[Node, Node] = {}  # in order
        self.labels: dict[Node, str] = {}  # what to call an entry, if it becomes a local
        self._known: dict[Node, Node] = {}

    def add(self, op: str, *args: Node, text: str = "") -> Node:
        node = _simplified(Node(op, args, text))
        if node in args or constant_of(node) is not None:
            return node
        if node not in self._known:
            self._known[node] = Node("entry", text=str(len(self.entries)))
            self.entries[self._known[node]] = node
        return self._known[node]

    def record(self, tree: Node, bound: Mapping[str, Node]) -> Node:
        """`bound` has the values of the tree's locals, and of any of its terms."""
        if tree.op in ("local", "term"):
            return bound.get(tree.text, tree)
        if not tree.args or tree.op in ("indexed", "block"):
            return tree
        return self.add(tree.op, *(self.record(x, bound) for x in tree.args), text=tree.text)

    def arguments(self, value: Node) -> tuple[Node, ...]:
        return self.entries[value].args if value in self.entries else ()

    def below(self, roots: Iterable[Node], ends: Iterable[Node] = ()) -> set[Node]:
        """The roots, and all that they are made of, down to `ends`."""
        found, ends = set(roots), set(ends)
        for entry in reversed(self.entries):
            if entry in found and entry not in ends:
                found.update(self.arguments(entry))
        return found

    def written(self, results: Sequence[Statement], read: Mapping[Node, Node], taken: Iterable[str]) -> list[Statement]:
        """The results as trees, with locals for what they share. `read` has the operands that stand for some values."""
        live = self.below((x.value for x in results), read)
        uses = collections.Counter(x.value for x in results)
        uses.update(x for entry in live - read.keys() for x in self.arguments(entry))
        trees, names, statements = dict(read), Names(taken), list[Statement]()
        for result in results:
            needed = self.below([result.value], trees) - trees.keys()
            for entry, node in ((x, node) for x, node in self.entries.items() if x in needed):
                trees[entry] = tree = node._replace(args=tuple(trees.get(x, x) for x in node.args))
                if uses[entry] > 1 or len([*tree.walk()]) > _LONGEST_INLINED:
                    trees[entry] = Node("local", text=names.new(self.labels.get(entry, "t")))
                    statements.append(Statement(trees[entry], tree))
            statements.append(dataclasses.replace(result, value=trees.get(result.value, result.value)))
        return statements


def _simplified(node: Node) -> Node:
    """Only as far as the slopes of constants call for."""
    match node.op, [*map(constant_of, node.args)]:
        case "*" | "**", [_, 1]:
            return node.args[0]
        case "*", [1, _]:
            return node.args[1]
        case "-", [float(x), float(y)]:
            return number(x - y)
        case "!=", [float(x), float(y)]:
            return number(x != y)
        case "where", [float(condition), _, _]:
            return node.args[1 if condition else 2]
    return node
