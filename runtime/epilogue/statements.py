"""Reads a program's statements, and checks them against each other and against the limits."""

import ast
import dataclasses
import functools
import math
from collections.abc import Sequence

from . import advice
from .dialects import EPILOGUE, REDUCTIONS, Dialect
from .expressions import Expressions
from .program import FRAGMENT_COLUMNS, MAIN, Epilogue, Statement
from .source import MAX_LENGTH, MAX_NODES, MAX_PROGRAM_LENGTH, Position, ProgramError, Source
from .tree import Node, rotation_of

MAX_STATEMENTS = 32
MAX_PROGRAM_NODES = 512
MAX_OPERANDS = 16
MAX_OUTPUTS = 8
MAX_COLUMNS = 256  # of B, that one warp can hold
_REDUCTION_TARGETS = "[m], [n], [()] or [m, n // G]"


@functools.lru_cache(maxsize=1024)
def parse(source: str | None, dialect: Dialect = EPILOGUE) -> Epilogue:
    """Raises ProgramError for anything outside the language. None means `acc`, or `s`."""
    return checked(read(dialect.terms[0] if source is None else source, dialect), dialect)


def read(text: str, dialect: Dialect) -> list[Statement]:
    """Checks each statement against those before it."""
    source = Source(text, dialect)
    if not (body := source.statements()):
        raise ProgramError(Position(), f"an empty {dialect.name} is not an expression.")
    if len(body) > MAX_STATEMENTS:
        reason = f"the program has {len(body)} statements, and the limit is {MAX_STATEMENTS}."
        raise ProgramError(source.position(body[MAX_STATEMENTS]), reason)
    expressions, statements = Expressions(source, dialect, {*map(_assigned_name, body)}), []
    for node in body:
        if isinstance(node, ast.Expr) and node is body[-1]:
            statement = Statement(Node("element", text=MAIN), expressions.value(node.value))
        else:
            statement = expressions.done[_assigned_name(node)] = _assignment(node, expressions, dialect)
        statements.append(dataclasses.replace(statement, position=source.position(node)))
        if statement.name in expressions.done:
            expressions.done[statement.name] = statements[-1]
    return statements


def checked(statements: Sequence[Statement], dialect: Dialect) -> Epilogue:
    """Checks the program as a whole."""
    _check_limits(statements)
    program, last = Epilogue(_with_one_kind_for_each_operand(statements)), statements[-1].position
    if not program.outputs:
        raise ProgramError(last, "the program has no output. End it with a bare expression, which is the main one.")
    used = program.terms & {term for required in dialect.uses for term in required}
    if not any(used == {*required} for required in dialect.uses):
        raise ProgramError(last, f"'{program.text}' must use {dialect.must_use}.")
    _check_columns(program)
    return program


def _assigned_name(node: ast.stmt) -> str:
    match node:
        case ast.Assign(targets=[ast.Name(id=name) | ast.Subscript(value=ast.Name(id=name))]):
            return name
    return ""


def _assignment(node: ast.stmt, expressions: Expressions, dialect: Dialect) -> Statement:
    if isinstance(node, ast.Expr):
        raise expressions.error(
            node,
            "only the last statement can be a bare expression, which is the main output. Give this one a name. An"
            " expression goes on one line, unless it is in brackets.",
        )
    if not (isinstance(node, ast.Assign) and (name := _assigned_name(node)) and dialect.has_programs):
        raise expressions.error(node, advice.for_statement(node, dialect.has_programs))
    if earlier := expressions.done.get(name):
        raise expressions.error(node, f"'{name}' is assigned twice; the first is at {earlier.position}.")
    if name in (MAIN, *dialect.terms, *"e" * ("e" in dialect.reserved)):
        hint = " The main output is a last bare expression." * (name == MAIN)
        raise expressions.error(node, f"'{name}' is reserved and cannot be assigned.{hint}")
    if not isinstance(subscript := node.targets[0], ast.Subscript):
        return Statement(Node("local", text=name), expressions.value(node.value))

    target = expressions.array(subscript, name)
    by_blocks = [(x.op, x.text or str(x.args[0])) for x in target.args[:2]] == [("term", "m"), ("//", "n")]
    target = target._replace(op="block") if by_blocks and len(target.args) == 2 else target
    reduces = target.op in ("row", "column", "device_scalar", "block")
    if reduction := expressions.reduction(node.value):
        if not reduces:
            raise expressions.error(node, f"a reduction goes into {_REDUCTION_TARGETS}, and not into '{target}'.")
        return Statement(target, expressions.value(reduction[1]), reduction[0])
    value = expressions.value(node.value)
    if reduces or not target.axes() >= {"m", "n"}:
        raise expressions.error(
            node,
            f"many elements would go to each place of '{target}'. Index it by both m and n, or make the right side a"
            f" reduction ({', '.join(REDUCTIONS)}) into {_REDUCTION_TARGETS}.",
        )
    return Statement(target, value)


def _check_limits(statements: Sequence[Statement]) -> None:
    """The manifest holds the canonical text, and it is parsed again from there, so the limits are on that."""
    nodes, length, operands, outputs = 0, 0, set[str](), 0
    for statement in statements:
        own = [*statement.nodes()]
        nodes, length = nodes + len(own), length + len(text := str(statement)) + 2
        operands |= {node.text for node in own if node.is_operand}
        outputs += statement.kind != "local"
        for what, count, things, limit in (
            ("expression", len(own), "terms and operations", MAX_NODES),
            ("expression", len(text), "characters when it is spaced out", MAX_LENGTH),
            ("program", nodes, "terms and operations", MAX_PROGRAM_NODES),
            ("program", length, "characters when it is spaced out", MAX_PROGRAM_LENGTH),
            ("program", len(operands), "operands", MAX_OPERANDS),
            ("program", outputs, "outputs", MAX_OUTPUTS),
        ):
            if count > limit:
                raise ProgramError(statement.position, f"the {what} has {count:,} {things}; the limit is {limit:,}.")


def _with_one_kind_for_each_operand(statements: Sequence[Statement]) -> tuple[Statement, ...]:
    """Where one use of an array has a computed index, all of its uses are of that kind: `x[n] + x[n - 1]`."""
    indexed = {x.text: len(x.args) for each in statements for x in each.nodes() if x.op == "indexed"}

    def widened(node: Node) -> Node:
        fits = node.is_operand and indexed.get(node.text) == len(node.indices)
        return Node("indexed", node.indices, node.text) if fits else node

    found = tuple(
        dataclasses.replace(x, target=x.target.rebuilt(widened), value=x.value.rebuilt(widened)) for x in statements
    )
    first: dict[str, Node] = {}
    for statement in found:
        for node in (x for x in statement.nodes() if x.is_operand):
            if ((other := first.setdefault(node.text, node)).op, len(other.args)) != (node.op, len(node.args)):
                raise ProgramError(statement.position, f"'{node}' is also used as '{other}'. Use two names.")
    return found


def _check_columns(program: Epilogue) -> None:
    most, together = MAX_COLUMNS // program.sums, FRAGMENT_COLUMNS
    because = ", since each takes two of B's" * (program.sums > 1)
    for statement in program.statements:
        if (block := statement.block) not in (held := (2, 4, *range(8, most + 1, 8))) and statement.kind == "block":
            nearest = min(held, key=lambda size: abs(size - block))
            raise ProgramError(
                statement.position,
                f"no tile can hold blocks of {block} columns. A block has 2 or 4, or a multiple of 8 up to"
                f" {most}{because}. The nearest that works is {nearest}, in a tile whose N is a multiple of"
                f" {max(nearest, 8) * program.sums}. For whole rows, reduce into [m].",
            )
        periods = [rotation[1] for rotation in map(rotation_of, statement.nodes()) if rotation]
        if (together := math.lcm(together, block, *periods)) > most:
            raise ProgramError(
                statement.position,
                f"the program's blocks and periods need {together} columns together, and no tile can hold more than"
                f" {most}{because}. A tile whose N is {MAX_COLUMNS} holds any that divide {most}.",
            )
