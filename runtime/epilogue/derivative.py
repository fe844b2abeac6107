"""A program's derivative: what its forward pass keeps, and the programs that make the gradients from that.

Those are epilogues too, of a product that has no terms. So they need no kernel of their own, and their `acc` is 0.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..core.errors import ArgumentError
from ..dtypes import FLOATS
from .adjoints import ZERO, Forward, Partials, Sweep
from .dialects import ANY, Dialect
from .program import MAIN, Epilogue, Statement
from .source import ProgramError
from .statements import parse
from .steps import Packer, Step
from .tape import Names
from .tree import INTERLEAVED, Node

SUMS = "acc"  # stands for whichever terms a program has its sums in
BY_GROUP = ("group", "group_column")  # these operands' gradients are `[m, n]`, and are summed after the steps
GROUP_NUMBERS = "group_numbers_"  # a step's operand that holds `e`, which is only an index
_ACC, _M, _N = (Node("term", text=x) for x in (SUMS, "m", "n"))
_TERM_NAMES = dict(zip(INTERLEAVED, ("even", "odd"), strict=True))


@dataclass(frozen=True)
class Derivative:
    """A manifest holds this as it is. The steps read the operands, the outputs and their gradients by name."""

    forward: str  # the program, with any outputs that only the steps want after its own
    kept: dict[str, str]  # the types of those
    main: str  # what the steps call the main output, since no operand can be `out`
    incoming: dict[str, str]  # the name of each output's gradient
    steps: tuple[Step, ...]
    gradients: dict[str, str]  # the array that is each term's or operand's gradient, if it has one
    scattered: tuple[tuple[str, ...], ...] = ()  # a use of an operand: its name, its terms, and each of their indices

    def steps_for(self, wanted: Collection[str]) -> tuple[list[Step], set[str]]:
        """Those that the gradients of these terms and operands take, and the names of all that is read."""
        read, steps = {self.gradients[x] for x in wanted if x in self.gradients}, list[Step]()
        read |= {x for name, *arrays in self.scattered if name in wanted for x in arrays}
        for step in reversed(self.steps):
            if read & step.outputs.keys():
                steps.insert(0, step)
                read |= {name for name, _ in parse(step.program, ANY).operands}
        return steps, read


def terms_of(program: Epilogue) -> tuple[str, ...]:
    """Those that make up its sums, whether or not it uses them all."""
    return INTERLEAVED if program.interleaved else ("gate", "up") if program.b_parts > 1 else (SUMS,)


def is_scattered(program: Epilogue, name: str) -> bool:
    """Whether no reduction can make an operand's gradient. Its steps then give each term, and where it is to go."""
    uses = program.indexed.get(name)
    if not uses or (_is_by_blocks(uses[0]) and len(uses) == 1):
        return False
    return len(uses[0].args) > 1 or {axis for x in uses for axis in x.axes()} not in (set(), {"m"}, {"n"})


def derive(
    program: Epilogue,
    dtypes: Mapping[str, str],
    wanted: Collection[str],
    given: Collection[str] | None = None,
    dialect: Dialect = ANY,
    partials: Partials = lambda call: (),
) -> Derivative:
    """`dtypes` has the types of the arrays, of the outputs, and under `SUMS` of the sums' gradient.

    `wanted` are `SUMS` and operands. `given` are the outputs that have gradients, by default all
    that can. What the forward pass keeps does not depend on `given`, which is known only afterwards.
    """
    for statement in (x for x in program.outputs.values() if x.kind == "indexed"):
        raise ArgumentError(f"'{statement.target}' is written in place, so this epilogue has no backward pass.")
    try:
        return _Deriver(program, dtypes, wanted, dialect, partials).derivative(given)
    except ProgramError as error:
        raise ArgumentError(f"the backward pass of '{program.text}' cannot be written: {error.reason}") from None


class _Results(NamedTuple):
    outputs: dict[Statement, str]  # of the steps, with their types
    folds: list[Step]  # of some of those
    gradients: dict[str, str]
    scattered: list[tuple[str, ...]]


class _Deriver:
    def __init__(
        self,
        program: Epilogue,
        dtypes: Mapping[str, str],
        wanted: Collection[str],
        dialect: Dialect,
        partials: Partials,
    ) -> None:
        self._program, self._dtypes, self._dialect, self._partials = program, dtypes, dialect, partials
        self._forward = Forward(program)
        self._tape = self._forward.tape
        self._names = Names([*dict(program.operands), *program.outputs, *program.locals, *dict(dialect.functions)])
        self._main = self._names.new("result")
        self._incoming = {x: self._names.new(f"d_{x}") for x in program.outputs if dtypes[x] in FLOATS}
        self._uses = {x: [Node("term", text=x)] for x in terms_of(program) if SUMS in wanted}
        for name in (name for name in program.arrays if name in wanted):
            self._uses[name] = program.indexed.get(name) or [Node(dict(program.operands)[name], text=name)]
        self._kept: dict[tuple[Node, str], Node] = {}  # the operand for each value, in a type
        self._cut = self._cut_for(self._results(self._incoming).outputs)

    def derivative(self, given: Collection[str] | None) -> Derivative:
        incoming = {name: x for name, x in self._incoming.items() if given is None or name in given}
        results, folds, gradients, scattered = self._results(incoming)
        own = {self._main, *self._program.outputs}
        kept = {x.text: dtype for (_, dtype), x in self._kept.items() if x.text not in own}
        more = [Statement(x, self._forward.trees[value]) for (value, _), x in self._kept.items() if x.text in kept]
        statements = sorted([*self._program.statements, *more], key=lambda x: x.name == MAIN)
        forward = parse("; ".join(map(str, statements)), self._dialect).text
        names = Names(
            (self._names.taken - self._program.locals.keys()) | {x.name for x in results} | {*gradients.values()}
        )
        steps = Packer(self._tape, self._cut, names, self._dialect).steps(results)
        return Derivative(forward, kept, self._main, incoming, (*steps, *folds), gradients, tuple(scattered))

    def _results(self, incoming: Mapping[str, str]) -> _Results:
        names, leaves = Names(self._names.taken), [x for uses in self._uses.values() for x in uses]
        exact = functools.partial(self._keep, dtype="fp32")
        sweep = Sweep(self._forward, incoming, leaves, names, exact, self._partials)
        results, folds, gradients, scattered = found = _Results(dict.fromkeys(sweep.totals, "fp32"), [], {}, [])
        arriving = {Node("element", text=x): self._dtypes[name] for name, x in incoming.items()}
        for name, uses in self._uses.items():
            is_term = uses[0].op == "term"
            values = {x: value for x in uses if (value := sweep.gradient(x) or (ZERO if is_term else None))}
            if not values:
                continue
            gradients[name] = names.new(f"d_{_TERM_NAMES.get(name, name)}")
            use, value = next(iter(values.items()))
            if is_term or use.op in ("element", *BY_GROUP):
                dtype = self._dtypes[name if use.op == "element" else SUMS]
                if arriving.get(value) == dtype and (name == SUMS or not is_term):
                    gradients[name] = value.text
                else:
                    results[Statement(Node("element", text=gradients[name]), value)] = dtype
            elif is_scattered(self._program, name):
                for x, term in values.items():
                    own = [names.new(f"{gradients[name]}_{word}") for word in ("term", *["at"] * len(x.args))]
                    stored = term, *(index.rebuilt(_as_value) for index in x.args)
                    parts = [Statement(Node("element", text=y), z) for y, z in zip(own, stored, strict=True)]
                    results |= dict.fromkeys(parts, "fp32")
                    scattered.append((name, *own))
            elif use.op != "indexed" or _is_by_blocks(use):
                kind = "block" if use.op == "indexed" else use.op
                results[Statement(use._replace(op=kind, text=gradients[name]), value, "sum")] = "fp32"
            else:
                parts, fold = _folded(values, gradients[name], names)
                results |= dict.fromkeys(parts, "fp32")
                folds.append(fold)
        return found

    def _cut_for(self, results: Collection[Statement]) -> dict[Node, Node]:
        """The values to keep, one at most for each term, and the operands that they become.

        Each is the last that all the needed values have in common. So `relu(acc + bias[n])` keeps no rounded `acc`,
        from which it would find the wrong side of the kink.
        """
        tape, terms = self._tape, [Node("term", text=x) for x in terms_of(self._program)]
        of_sums = self._forward.made_of(terms, through_blocks=False)
        needed = tape.below((x.value for x in results), of_sums) & of_sums
        involved, cut = tape.below(needed) & of_sums, {}
        for value in (x for x in terms if x in involved):
            while value not in needed and len(users := [x for x in involved if value in tape.arguments(x)]) == 1:
                value = users[0]
            cut[value] = self._keep(value, self._dtypes[MAIN] if self._dtypes[MAIN] in FLOATS else "fp32")
        return cut

    def _keep(self, value: Node, dtype: str) -> Node:
        """One of the program's own outputs will do."""
        if held := self._kept.get((value, "fp32")) or self._kept.get((value, dtype)):
            return held
        outputs = (name for name, x in self._program.outputs.items() if x.kind == "element")
        own = (x for x in outputs if self._forward.values[x] == value and self._dtypes[x] in (dtype, "fp32"))
        label = self._tape.labels.get(value) or _TERM_NAMES.get(value.text, value.text * (value.op == "term"))
        name = next(own, None) or self._names.new(f"kept_{label}".rstrip("_"))
        return self._kept.setdefault((value, dtype), Node("element", text=self._main if name == MAIN else name))


def _as_value(node: Node) -> Node:
    return Node("group", text=GROUP_NUMBERS) if node == Node("term", text="e") else node


def _is_by_blocks(use: Node) -> bool:
    return len(use.args) == 2 and use.args[0] == _M and use.args[1].op == "//" and use.args[1].args[0] == _N


def _folded(values: Mapping[Node, Node], name: str, names: Names) -> tuple[list[Statement], Step]:
    """For a vector at computed indices: each use's total for each column or row, and a step that gathers those."""
    use = next(iter(values))
    kind, across, result = ("row", _N, "column") if any("m" in x.axes() for x in values) else ("column", _M, "row")
    parts, total = [], _ACC
    for x, value in values.items():
        parts.append(Statement(Node(kind, text=names.new(f"{name}_by_{kind}")), value, "sum"))
        total = Node("+", (total, Node("where", (Node("==", (x.args[0], across)), parts[-1].target, ZERO))))
    program = parse(str(Statement(Node(result, text=name), total, "sum")), ANY)
    sizes = (use.text, "") if result == "row" else ("", use.text)
    return parts, Step(program.text, {name: "fp32"}, program.arrays, *sizes)
