"""A program that has been checked, and what follows from it for a call and for a kernel."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from .source import Position
from .tree import INDICES, INTERLEAVED, SCALARS, Node, rotation_of

MAIN = "out"  # the name of the output that a last bare expression gives
FRAGMENT_COLUMNS = 8
_REDUCED = {"row": "n", "block": "n", "column": "m", "device_scalar": "mn"}


@dataclass(frozen=True)
class Statement:
    """`target` is a "local", or an output. That has the kind that an operand with its index would, or is a "block"."""

    target: Node
    value: Node
    reduction: str = ""  # the function that `value` is the argument of, if the target leaves out some of m and n
    position: Position = field(default=Position(), compare=False)

    @property
    def name(self) -> str:
        return self.target.text

    @property
    def kind(self) -> str:
        return self.target.op

    @property
    def reduced_axes(self) -> str:
        return _REDUCED.get(self.kind, "")

    @property
    def block(self) -> int:
        """The G of `[m, n // G]`, or 1."""
        return int(self.target.args[1].args[1].text) if self.kind == "block" else 1

    def nodes(self, into_indices: bool = True) -> Iterator[Node]:
        """All that it reads."""
        for node in (self.value, *self.target.args * into_indices):
            yield from node.walk(into_indices)

    def __str__(self) -> str:
        value = f"{self.reduction}({self.value})" if self.reduction else str(self.value)
        return value if self.name == MAIN and self.kind != "local" else f"{self.target} = {value}"


@dataclass(frozen=True)
class Epilogue:
    """A score is one too, with one statement."""

    statements: tuple[Statement, ...]

    @functools.cached_property
    def text(self) -> str:
        """Equal for equal programs."""
        return "; ".join(map(str, self.statements))

    @property
    def tree(self) -> Node:
        """Of the last statement."""
        return self.statements[-1].value

    def nodes(self, into_indices: bool = True) -> Iterator[Node]:
        return (node for statement in self.statements for node in statement.nodes(into_indices))

    @functools.cached_property
    def operands(self) -> tuple[tuple[str, str], ...]:
        """The name and the kind of each, in order of first use."""
        return tuple({node.text: node.op for node in self.nodes() if node.is_operand}.items())

    @property
    def arrays(self) -> tuple[str, ...]:
        """The operands that are arrays on the device."""
        return tuple(name for name, kind in self.operands if kind != "scalar")

    @property
    def plain_arrays(self) -> tuple[tuple[str, str], ...]:
        """The vectors and matrices among the operands that are read at an element's own place, with their kinds."""
        return tuple((name, kind) for name, kind in self.operands if kind not in (*SCALARS, "indexed"))

    @functools.cached_property
    def outputs(self) -> dict[str, Statement]:
        """The main one comes first, if there is one."""
        found = (x for x in self.statements if x.kind != "local")
        return {x.name: x for x in sorted(found, key=lambda statement: statement.name != MAIN)}

    @property
    def named_outputs(self) -> list[Statement]:
        return [x for x in self.outputs.values() if x.name != MAIN]

    @functools.cached_property
    def locals(self) -> dict[str, Node]:
        return {x.name: x.value for x in self.statements if x.kind == "local"}

    @functools.cached_property
    def indexed(self) -> dict[str, list[Node]]:
        """The distinct uses of each operand or output that has a computed index."""
        found: dict[str, list[Node]] = {}
        for node in dict.fromkeys([*self.nodes(), *(x.target for x in self.statements)]):
            if node.op == "indexed":
                found.setdefault(node.text, []).append(node)
        return found

    @functools.cached_property
    def integers(self) -> frozenset[str]:
        """The operands that must be int32 or int64, because they are in an index, or under `//` or `%`."""
        roots = [x.args[0] for x in self.nodes() if x.op in ("//", "%")]
        roots += [index for uses in self.indexed.values() for use in uses for index in use.args]
        found = set[str]()
        while roots:
            for node in roots.pop().walk():
                if node.text not in found and (node.is_operand or node.op == "local"):
                    found.add(node.text)
                    roots += [self.locals[node.text]] if node.op == "local" else []
        return frozenset(found - self.locals.keys())

    @functools.cached_property
    def terms(self) -> frozenset[str]:
        """Those that it uses as values."""
        return frozenset(node.text for node in self.nodes(into_indices=False) if node.op == "term")

    @property
    def b_parts(self) -> int:
        """The matrices that B is loaded as: 2 for `gate` and `up`."""
        return 1 + ("gate" in self.terms)

    @property
    def interleaved(self) -> bool:
        return not self.terms.isdisjoint(INTERLEAVED)

    @property
    def sums(self) -> int:
        """How many columns of B make one of the output."""
        return self.b_parts + self.interleaved

    @functools.cached_property
    def rotations(self) -> tuple[tuple[int, int], ...]:
        """The width and the period of each."""
        return tuple(dict.fromkeys(filter(None, map(rotation_of, self.nodes()))))

    @functools.cached_property
    def span(self) -> int:
        """Its rotations and blocks stay within each run of this many columns of the output."""
        return math.lcm(*(period for _, period in self.rotations), *(x.block for x in self.statements))

    @property
    def columns(self) -> int:
        """Those that a warp must hold together: whole spans, in whole fragments."""
        return math.lcm(self.span, FRAGMENT_COLUMNS)

    @functools.cached_property
    def finishes_fragments(self) -> bool:
        """Whether each fragment can be finished on its own, so that several SMs may share the end of a tile."""
        return self.columns == FRAGMENT_COLUMNS and all(x.kind in ("local", "element") for x in self.statements)

    @functools.cached_property
    def knows_its_rows(self) -> bool:
        """Whether it would notice if batches became more rows: it uses the number `m`, or reduces down the rows."""
        indices = (node for uses in self.indexed.values() for use in uses for node in use.walk())
        numbered = "m" in self.terms or Node("term", text="m") in indices
        return numbered or any("m" in x.reduced_axes for x in self.statements)

    @functools.cached_property
    def is_pointwise(self) -> bool:
        """Whether it is one function of the sums and of the operands at the same place."""
        return not (self.named_outputs or self.indexed or self.rotations or self.terms & {"m", "n"})

    def scale_of(self, node: Node) -> tuple[Node, Node] | None:
        """(scale, x) if `node` is a scalar expression times `x[m, n]`, in either order."""
        if node.op == "*":
            for scale, x in (node.args, node.args[::-1]):
                steady = all(y.op in ("number", *SCALARS) or (y.args and not rotation_of(y)) for y in scale.walk())
                if x.op == "element" and steady and not any(y.op == "indexed" for y in scale.walk()):
                    return scale, x
        return None

    def written(self, name: str) -> str:
        """An operand or an output, with its index."""
        if name in self.indexed or name in self.outputs:
            return str(self.indexed[name][0] if name in self.indexed else self.outputs[name].target)
        return name + INDICES[dict(self.operands)[name]]
