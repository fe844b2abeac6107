"""The language of epilogues and scores: parses an expression into a tree, which is never evaluated as Python."""

import ast
import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from .core.errors import ArgumentError, suggestion

MAX_LENGTH = 2000
MAX_NODES = 128
MAX_OPERANDS = 16
FP32_MAX = 3.4028234663852886e38

# The fewest and the most arguments of each function.
FUNCTIONS = {
    **dict.fromkeys(("relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish"), (1, 1)),
    **dict.fromkeys(("exp", "log", "sqrt", "abs"), (1, 1)),
    "leaky_relu": (1, 2),
    "min": (2, 2),
    "max": (2, 2),
    "clamp": (3, 3),
    "where": (3, 3),
}

# Each kind of operand, and what follows its name. A score's kinds are its axes, such as "h" or "bij".
SCALARS = {"scalar": "", "device_scalar": "[()]"}
_MATRIX = {"column": "[n]", "row": "[m]", "element": "[m, n]"}
_GROUPS = {"group": "[e]", "group_column": "[e, n]"}
SCORE_KINDS = {"".join(x): f"[{', '.join(x)}]" for count in range(1, 5) for x in itertools.combinations("bhij", count)}
INDICES = SCALARS | _MATRIX | _GROUPS | SCORE_KINDS


class Dialect(NamedTuple):
    """The names and indices that one operation's expressions may use."""

    name: str  # of the option and the config key
    terms: tuple[str, ...]  # what the kernel supplies; the first alone is the default expression
    kinds: tuple[str, ...]  # of its operands
    # An operand is also a keyword argument, so it cannot share a name with an option. Never add to a released list.
    reserved: tuple[str, ...]
    indices: str  # for an error
    uses: tuple[tuple[str, ...], ...] = ()  # of all the terms in these sets, an expression must use exactly one set
    must_use: str = ""  # the same in words, for an error
    functions: tuple[tuple[str, int], ...] = ()  # a config's own, and the arguments of each


CALL_OPTIONS = ("out", "stream", "sms", "operands")
EPILOGUE = Dialect(
    name="epilogue",
    terms=("acc", "gate", "up"),
    kinds=(*SCALARS, *_MATRIX),
    reserved=(*CALL_OPTIONS, "m", "n", "epilogue", "out_dtype", "precision", "schedule", "splits"),
    indices="{0}[n], {0}[m], {0}[m, n] or {0}[()]",
    uses=(("acc",), ("gate", "up")),
    must_use="either 'acc', the product, or both 'gate' and 'up', its two halves",
)
# Every kind of operand that a product has, and no reserved names: for reading back an epilogue that was accepted.
ANY = EPILOGUE._replace(
    kinds=(*EPILOGUE.kinds, *_GROUPS), reserved=(), indices="{0}[n], {0}[m], {0}[m, n], {0}[e], {0}[e, n] or {0}[()]"
)

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
COMPARISONS = tuple(_COMPARISONS.values())
PRECEDENCE = {**dict.fromkeys(COMPARISONS, 1), "+": 2, "-": 2, "*": 3, "/": 3, "neg": 4, "**": 5}


class Node(NamedTuple):
    """`op` is an operator, a function, "neg", or a leaf: "number", "term" or a kind of operand."""

    op: str
    args: tuple["Node", ...] = ()
    text: str = ""  # a leaf's name or digits

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def binds(self) -> int:
        return PRECEDENCE.get(self.op, 6)

    def brackets(self) -> tuple[bool, ...]:
        """Which arguments of an operator need brackets to keep this tree's shape."""
        if self.op == "neg":
            return (self.args[0].binds() <= self.binds(),)
        left, right = self.args
        chains = self.op in ("+", "-", "*", "/")
        return left.binds() < self.binds() + (not chains), right.binds() <= self.binds()

    def __str__(self) -> str:
        if not self.args:
            return self.text + INDICES.get(self.op, "")
        if self.op not in PRECEDENCE:
            return f"{self.op}({', '.join(map(str, self.args))})"
        parts = [f"({arg})" if wrap else str(arg) for arg, wrap in zip(self.args, self.brackets(), strict=True)]
        return "-" + parts[0] if self.op == "neg" else f" {self.op} ".join(parts)


class Epilogue(NamedTuple):
    tree: Node
    text: str  # equal for equal trees
    operands: tuple[tuple[str, str], ...]  # (name, kind), in order of first use
    gated: bool

    @property
    def arrays(self) -> tuple[str, ...]:
        """The operands that are arrays on the device."""
        return tuple(name for name, kind in self.operands if kind != "scalar")

    def scale_of(self, node: Node) -> tuple[Node, Node] | None:
        """(scale, x) if `node` is a scalar expression times `x[m, n]`, in either order."""
        if node.op == "*":
            for scale, x in (node.args, node.args[::-1]):
                varies = any(leaf.op in ("term", *_MATRIX, *_GROUPS) for leaf in scale.walk())
                if x.op == "element" and not varies:
                    return scale, x
        return None


def parse_tree(source: str, dialect: Dialect) -> Node:
    source = source.strip()
    if len(source) > MAX_LENGTH:
        raise ArgumentError(f"the expression has {len(source):,} characters, and the limit is {MAX_LENGTH:,}.")
    if stray := re.search(r"[^A-Za-z0-9_ \t+\-*/<>=!().,\[\]]", source):
        hint = " A power is written x ** 2." * (stray[0] == "^")
        raise ArgumentError(
            f"{stray[0]!r} cannot appear in the {dialect.name}, which is one arithmetic expression on one line.{hint}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        if isinstance(error, SyntaxError) and "nested" not in error.msg:
            raise ArgumentError(f"{source!r} is not an expression: {error.msg}.") from None
        raise _too_deep() from None
    return _convert(body, dialect, 1)


@functools.lru_cache(maxsize=1024)
def parse(source: str | None, dialect: Dialect = EPILOGUE) -> Epilogue:
    """Raises ArgumentError for anything outside the language. None means `acc`, or `s`."""
    tree = parse_tree(dialect.terms[0] if source is None else source, dialect)
    nodes = list(tree.walk())
    if len(nodes) > MAX_NODES:
        raise ArgumentError(f"the expression has {len(nodes)} terms and operations, and the limit is {MAX_NODES}.")
    operands: dict[str, str] = {}
    for node in nodes:
        if node.op in INDICES and operands.setdefault(node.text, node.op) != node.op:
            raise ArgumentError(f"'{node}' is also used as '{node.text}{INDICES[operands[node.text]]}'. Use two names.")
    if len(operands) > MAX_OPERANDS:
        raise ArgumentError(f"the expression has {len(operands)} operands, and the limit is {MAX_OPERANDS}.")
    terms = {node.text for node in nodes if node.op == "term"}
    used = terms & {term for required in dialect.uses for term in required}
    if not any(used == {*required} for required in dialect.uses):
        raise ArgumentError(f"'{tree}' must use {dialect.must_use}.")
    text = str(tree)
    if len(text) > MAX_LENGTH:  # the manifest holds this text, and it is parsed again from there
        raise ArgumentError(f"spaced out, the expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    return Epilogue(tree, text, tuple(operands.items()), "gate" in terms)


def _too_deep() -> ArgumentError:
    return ArgumentError(f"the expression is over the limit of {MAX_NODES} terms, operations and levels of brackets.")


def _convert(node: ast.expr, dialect: Dialect, depth: int) -> Node:
    if depth > MAX_NODES:
        raise _too_deep()

    def branch(op: str, *args: ast.expr) -> Node:
        return Node(op, tuple(_convert(arg, dialect, depth + 1) for arg in args))

    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            if value > FP32_MAX:
                raise ArgumentError(f"a constant is too large for fp32, whose limit is {FP32_MAX:.3g}.")
            return Node("number", text=repr(float(value)).removesuffix(".0"))
        case ast.Name(id=name):
            return Node("term", text=name) if name in dialect.terms else _operand(dialect, name, "")
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Name() | ast.Tuple() as index) if _is_flat(index):
            return _operand(dialect, name, ast.unparse(node)[len(name) :])
        case ast.Subscript(value=ast.Name(id=name)):
            return _operand(dialect, name, "[...]")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return branch("neg", operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert(operand, dialect, depth + 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return branch(_ARITHMETIC[type(op)], left, right)
        case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _COMPARISONS:
            return branch(_COMPARISONS[type(test)], left, right)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
            known = FUNCTIONS | {own: (count, count) for own, count in dialect.functions}
            if name not in known:
                raise ArgumentError(f"unknown function '{name}'. {suggestion(name, known)}")
            fewest, most = known[name]
            if not fewest <= len(args) <= most:
                count = str(most) if fewest == most else f"{fewest} or {most}"
                raise ArgumentError(f"{name} takes {count} argument{'s' * (most > 1)}, not {len(args)}.")
            return branch(name, *args, ast.Constant(0.01)) if len(args) < most else branch(name, *args)
    raise ArgumentError(
        "an expression may hold only numbers, names, + - * / **, single comparisons, and functions with positional"
        f" arguments; found a Python {type(getattr(node, 'op', node)).__name__}."
    )


def _is_flat(index: ast.expr) -> bool:
    return not isinstance(index, ast.Tuple) or all(isinstance(item, ast.Name) for item in index.elts)


def _operand(dialect: Dialect, name: str, index: str) -> Node:
    if name in (*dialect.reserved, *dialect.terms, *FUNCTIONS) or name.startswith("_"):
        raise ArgumentError(f"'{name}' is reserved and cannot name an operand. Choose another name.")
    for kind in dialect.kinds:
        if index == INDICES[kind]:
            return Node(kind, text=name)
    raise ArgumentError(f"'{name}{index}' has an unknown index. Write {dialect.indices.format(name)}.")
