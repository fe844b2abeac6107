"""An expression as a tree, and its canonical text."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# Each kind of operand, and what follows its name. A score's kinds are its axes, such as "h" or "bij".
# An array with any other index is of the kind "indexed".
SCALARS = {"scalar": "", "device_scalar": "[()]"}
MATRIX = {"column": "[n]", "row": "[m]", "element": "[m, n]"}
GROUPS = {"group": "[e]", "group_column": "[e, n]"}
SCORE_KINDS = {"".join(x): f"[{', '.join(x)}]" for count in range(1, 5) for x in itertools.combinations("bhij", count)}
INDICES = SCALARS | MATRIX | GROUPS | SCORE_KINDS

INTERLEAVED = ("acc[2 * n]", "acc[2 * n + 1]")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
PRECEDENCE = {**dict.fromkeys(COMPARISONS, 1), "+": 2, "-": 2, "*": 3, "/": 3, "//": 3, "%": 3, "neg": 4, "**": 5}
_LONGEST_RUN = 16  # the most elements that one access of 16 bytes holds


class Node(NamedTuple):
    """`op` is an operator, a function, "neg", or one of these:

    - "number", "term", "local" or a kind of operand, which have no arguments.
    - "indexed", an operand whose arguments are its indices.
    - "block", a reduction into `[m, n // G]` that is read back. Its arguments are those two indices.
    - "own", a call of one of the config's functions.
    """

    op: str
    args: tuple["Node", ...] = ()
    text: str = ""  # a name, or a number's digits

    def walk(self, into_indices: bool = True) -> Iterator["Node"]:
        yield self
        if into_indices or self.op not in ("indexed", "block"):
            for arg in self.args:
                yield from arg.walk(into_indices)

    def rebuilt(self, change: Callable[["Node"], "Node"]) -> "Node":
        """With `change` applied to every node, from the leaves up."""
        return change(self._replace(args=tuple(arg.rebuilt(change) for arg in self.args)))

    @property
    def is_operand(self) -> bool:
        return self.op in INDICES or self.op == "indexed"

    @property
    def indices(self) -> tuple["Node", ...]:
        """Of a product's operand, whatever its kind."""
        return self.args or tuple(Node("term", text=x) for x in INDICES[self.op] if x.isalpha())

    def whole_number(self) -> int | None:
        """Its value, if it is a constant integer."""
        if self.op == "neg":
            return (value := self.args[0].whole_number()) and -value
        return int(self.text) if self.op == "number" and self.text.isdigit() else None

    def is_integer(self, holds_integers: Callable[["Node"], bool]) -> bool:
        """Whether it can be computed in integers. `holds_integers` says that of each operand and local."""
        if self.op in ("number", "term"):
            return self.text.isdigit() or self.text in ("m", "n", "e")
        if self.is_operand or self.op == "local":
            return holds_integers(self)
        if self.op == "*" and all(arg.whole_number() is None for arg in self.args):  # which could overflow
            return False
        return self.op in ("+", "-", "*", "//", "%", "neg") and all(x.is_integer(holds_integers) for x in self.args)

    def axes(self) -> set[str]:
        """Those of m, n and e that an operand or an index depends on."""
        leaves = (x for node in self.walk() for x in (node.indices if node.op in INDICES else (node,)))
        return {x.text for x in leaves if x.op == "term"}

    def binds(self) -> int:
        return PRECEDENCE.get(self.op, 6)

    def brackets(self) -> tuple[bool, ...]:
        """Which arguments of an operator need brackets to keep this tree's shape."""
        if self.op == "neg":
            return (self.args[0].binds() <= self.binds(),)
        left, right = self.args
        chains = self.op not in ("**", *COMPARISONS)
        return left.binds() < self.binds() + (not chains), right.binds() <= self.binds()

    def __str__(self) -> str:
        if not self.args:
            return self.text + INDICES.get(self.op, "")
        parts = [*map(str, self.args)]
        if self.op in ("indexed", "block"):
            return f"{self.text}[{', '.join(parts)}]"
        if self.op == "rotate_half":
            parts[2:] = [f"period={parts[2]}"] * (parts[1] != parts[2])
        if self.op not in PRECEDENCE:
            return f"{self.text or self.op}({', '.join(parts)})"
        parts = [f"({part})" if wrap else part for part, wrap in zip(parts, self.brackets(), strict=True)]
        return "-" + parts[0] if self.op == "neg" else f" {self.op} ".join(parts)


def rotation_of(node: Node) -> tuple[int, int] | None:
    """The width and the period, if it reads a neighbouring column."""
    if node.op == "rotate_half":
        return int(node.args[1].text), int(node.args[2].text)
    return (2, 2) if node.op == "rotate_pairs" else None


def period_along_n(index: Node) -> int:
    """After how many columns an index, or an indexed operand, is sure to repeat. 0 if it is not."""
    if "n" not in index.axes():
        return 1
    if index.op == "%" and _step_along_n(index.args[0])[0] == 1:
        return period_along_n(index.args[0]) or int(index.args[1].text)
    return math.lcm(*map(period_along_n, index.args)) if index.args else 0


def contiguous_run(indices: Sequence[Node]) -> int:
    """How many adjacent columns, starting on a multiple of that count, lie side by side along the last axis."""
    steps = [*map(_step_along_n, indices)]
    contiguous = [step for step, _ in steps] == [0] * (len(steps) - 1) + [1] and "m" not in indices[-1].axes()
    return min(run for _, run in steps) if contiguous else 1


def _step_along_n(index: Node) -> tuple[int, int]:
    """By how much an index grows from one column to the next, and over how many columns that holds."""
    if "n" not in index.axes():
        return 0, _LONGEST_RUN
    if index.op == "term":
        return 1, _LONGEST_RUN
    if index.op not in ("+", "-", "%", "//"):
        return 0, 1
    inner, by = index.args[::-1] if index.op == "+" and index.args[1].whole_number() is None else index.args
    if (constant := by.whole_number()) is None:
        return 0, 1
    step, run = _step_along_n(inner)
    return step * (index.op != "//"), math.gcd(run, constant * step)
