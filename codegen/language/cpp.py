"""A program as a C++ function of one element, with a line for each statement."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import (
    COMPARISONS,
    INTERLEAVED,
    MAIN,
    PRECEDENCE,
    Epilogue,
    Node,
    Statement,
    rotation_of,
)

from .integers import Integers
from .ports import ports_of

_CALLS = {"/": "divide", "**": "pow", "//": "quotient", "%": "remainder"}
_TERMS = {"inf": "fn::infinity()", **dict(zip(INTERLEAVED, ("acc_even", "acc_odd"), strict=True))}
_PARAMETERS_WIDTH = 84


class Function(NamedTuple):
    """The pieces that a template puts together."""

    summary: str  # a comment, for a program of one statement
    columns: str  # what it needs together
    lines: list[str]  # of its parameters
    statements: list[str]  # all but the one that returns
    expression: str  # which that one returns


class Writer:
    def __init__(self, program: Epilogue, operand_types: Mapping[str, str]) -> None:
        self._program, self._ports = program, ports_of(program).by_node
        self._integers = Integers(program, operand_types)
        # An operand comes as an integer only if it is used as one, so a template's own epilogue can count on floats.
        roots = [x for node in program.nodes(False) if self._integers.compute(node) for x in node.args]
        roots += filter(self._integers.holds, program.locals.values())
        self._exact = {node for root in roots for node in root.walk(False)}
        self._exact |= {node for node in program.nodes(False) if node.op == "local" and self._integers.holds(node)}

    def function(self, output_types: Mapping[str, str], integer_sums: bool, addends: int = 0) -> Function:
        program = self._program
        sums = ("gate", "up") if program.b_parts > 1 else INTERLEAVED if program.interleaved else ("acc",)
        names = [_TERMS.get(x, x) for x in sums]
        # A bare sum of integers is stored exactly.
        as_bits = integer_sums and not addends and (output_types.get(MAIN), program.text) == ("int32", "acc")
        statements = [f"{x} = __float_as_int({x});  // integer sums arrive as their bits" for x in names]
        statements = statements * (integer_sums and not as_bits)
        added = [(x, f"{x}_addend{index + 1}") for index in range(addends) for x in names]
        statements += [f"{x} += {addend};" for x, addend in added]
        names += [addend for _, addend in added]
        for statement in program.statements:
            statements += [f"// {statement}"] * (len(program.statements) > 1 and _has_indices(statement))
            if statement is not program.outputs.get(MAIN):
                statements.append(self._statement(statement, output_types))
        expression = "0.0f" if MAIN not in program.outputs else "acc" if as_bits else self._main(output_types[MAIN])

        parameters = ", ".join([*(f"float\0{x}" for x in names), *map(self._parameter, self._ports)]) + ")\0{"
        lines = textwrap.wrap(parameters, _PARAMETERS_WIDTH, break_long_words=False)
        pairing = ", Pairing::kHalves" * (program.b_parts > 1) + ", Pairing::kInterleaved" * program.interleaved
        summary = f"  // {program.text}" * (len(program.statements) == 1)
        columns = f"Together<{program.columns}{pairing}>"
        return Function(summary, columns, [x.replace("\0", " ") for x in lines], statements, expression)

    def is_exact(self, node: Node) -> bool:
        """Whether the function takes this operand as an integer."""
        return node in self._exact

    def needed(self, name: str) -> str:
        """The condition under which an [m, n] operand must be read."""

        def conditions(node: Node) -> Iterator[str]:
            if (scaled := self._program.scale_of(node)) and scaled[1].text == name and not self.is_exact(scaled[1]):
                yield f"{self.write(scaled[0])} != 0"
            elif node.op == "element" and node.text == name:
                yield "true"
            else:
                for arg in node.args:
                    yield from conditions(arg)

        found = dict.fromkeys(text for x in self._program.statements for text in conditions(x.value))
        return "true" if "true" in found or not found else " || ".join(found)

    def write(self, node: Node) -> str:
        """As a float."""
        if node.op == "number":
            return f"{float(node.text)!r}f" if float(node.text) > 1e-45 else "0.0f"
        if self._integers.compute(node):
            return f"float({self._integer(node)})"
        if not node.args or node.op in ("indexed", "block"):
            return f"float({self._name(node)})" if node in self._exact else self._name(node)
        if scaled := self._program.scale_of(node):
            return f"fn::scaled({', '.join(map(self.write, scaled))})"
        if rotation_of(node):
            return f"{self._name(node)}({self.write(node.args[0])})"
        text = applied(node, [*map(self.write, node.args)])
        return f"float({text})" if node.op in COMPARISONS else text

    def _integer(self, node: Node) -> str:
        if node.op == "number":
            return node.text
        if (
            node.op in COMPARISONS
            and any(x.op == "term" for x in node.args)
            and all(x.op != "number" for x in node.args)
        ):
            sides = [f"int({x.text})" if x.op == "term" else f"fn::saturated({self._integer(x)})" for x in node.args]
            return f" {node.op} ".join(sides)
        if not node.args or node.op == "indexed":
            return self._name(node)
        args = [*map(self._integer, node.args)]
        if len(args) == 2 and all(x.whole_number() is not None for x in node.args):  # or it would have 32 bits
            args[0] = f"int64_t({args[0]})"
        return applied(node, args)

    def _name(self, node: Node) -> str:
        if node.op in ("local", "block"):
            return f"x_{node.text}"
        return self._ports[node].name if node in self._ports else _TERMS.get(node.text, node.text)

    def _parameter(self, node: Node) -> str:
        port = self._ports[node]
        if rotation_of(node) or (port.is_output and self._program.outputs[node.text].reduction):
            return f"Exchange&\0{port.name}"
        return f"{'float&' if port.is_output else 'int64_t' if node in self._exact else 'float'}\0{port.name}"

    def _statement(self, statement: Statement, output_types: Mapping[str, str]) -> str:
        name, value = f"x_{statement.name}", statement.value
        if statement.kind == "local" and self._integers.holds(value):
            return f"const int64_t {name} = {self._integer(value)};"
        if statement.kind == "local":
            return f"const float {name} = {self.write(value)};"
        if not statement.reduction:
            return f"{name} = {_stored(self.write(value), output_types[statement.name])};"
        read_back = statement.target in self._program.nodes()
        return f"const float {name} = " * read_back + f"{self._ports[statement.target].name}({self.write(value)});"

    def _main(self, dtype: str) -> str:
        tree = self._program.tree
        if DTYPES[dtype].size < 4 and tree.op == "gelu_tanh":
            return f"fn::gelu_tanh_16bit({self.write(tree.args[0])})"
        return _stored(self.write(tree), dtype)


def applied(node: Node, args: list[str], calls: Mapping[str, str] = _CALLS) -> str:
    """An operator or a function, with these arguments."""
    if node.op == "own":
        return f"own_{node.text}({', '.join(args)})"
    if node.op in calls or node.op not in PRECEDENCE:
        return f"fn::{calls.get(node.op, node.op)}({', '.join(args)})"
    args = [f"({arg})" if wrap else arg for arg, wrap in zip(args, node.brackets(), strict=True)]
    return "-" + args[0] if node.op == "neg" else f" {node.op} ".join(args)


def _stored(text: str, dtype: str) -> str:
    """An int32 result travels as its bits."""
    return f"__int_as_float(__float2int_rn({text}))" if dtype == "int32" else text


def _has_indices(statement: Statement) -> bool:
    """Whether the C++ leaves out something that is worth a comment."""
    nodes = statement.nodes(into_indices=False)
    return statement.kind not in ("local", "element") or any(x.op == "indexed" or rotation_of(x) for x in nodes)
