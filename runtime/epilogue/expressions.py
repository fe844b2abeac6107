"""Turns Python's reading of an expression into our tree, and refuses all that the language does not have."""

import ast
from collections.abc import Collection

from ..core.errors import suggestion
from . import advice
from .dialects import FUNCTIONS, REDUCTIONS, RESERVED_FUNCTIONS, ROTATIONS, Dialect
from .program import Statement
from .source import MAX_NODES, ProgramError, Source, too_deep
from .tree import COMPARISONS, INDICES, INTERLEAVED, Node

FP32_MAX = 3.4028234663852886e38
MAX_INDICES = 4
MAX_CONSTANT = 2**31 - 1  # in an index

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_DIVISIONS = {ast.FloorDiv: "//", ast.Mod: "%"}
_COMPARISONS = dict(zip((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), COMPARISONS, strict=True))
_SPELLINGS = {"2 * n": 0, "n * 2": 0, "2 * n + 1": 1, "n * 2 + 1": 1, "1 + 2 * n": 1, "1 + n * 2": 1}


class Expressions:
    """`assigned` has every name that the program assigns, and `done` the statements that have been read so far."""

    def __init__(self, source: Source, dialect: Dialect, assigned: Collection[str]) -> None:
        self._source, self._dialect, self._assigned = source, dialect, assigned
        self._own = {name: (count, count) for name, count in dialect.functions}
        self.done: dict[str, Statement] = {}
        self._integer_locals: dict[str, bool] = {}

    def value(self, node: ast.expr, depth: int = 1, in_index: bool = False) -> Node:
        if depth > MAX_NODES:
            raise too_deep(self._source.position(node))

        def branch(op: str, *args: ast.expr) -> Node:
            return Node(op, tuple(self.value(arg, depth + 1, in_index) for arg in args))

        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                if value > FP32_MAX:
                    raise self.error(node, f"a constant is too large for fp32, whose limit is {FP32_MAX:.3g}.")
                return Node("number", text=repr(float(value)).removesuffix(".0"))
            case ast.Name(id=name):
                return self._name(node, name, in_index)
            case ast.Subscript(value=ast.Name(id=name)):
                return self._read(node, name, depth)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return branch("neg", operand)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.value(operand, depth + 1, in_index)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return branch(_ARITHMETIC[type(op)], left, right)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _DIVISIONS and self._dialect.has_programs:
                return self._division(node, branch(_DIVISIONS[type(op)], left, right))
            case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _COMPARISONS:
                return branch(_COMPARISONS[type(test)], left, right)
            case ast.Call(func=ast.Name(id=name)) if name in ROTATIONS and self._is_ours(name):
                return self._rotation(node, name, depth)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                defaults = [ast.copy_location(ast.Constant(0.01), node)] * self._missing_arguments(node, name)
                call = branch(name, *args, *defaults)
                return call._replace(op="own", text=name) if name in self._own else call
        raise self.error(node, advice.for_expression(node))

    def array(self, node: ast.Subscript, name: str, depth: int = 1) -> Node:
        """An operand or an output, with its index."""
        self._check_name(node, name)
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if not self._dialect.has_programs:
            index = ", ".join(item.id if isinstance(item, ast.Name) else "..." for item in items)
            return self._plain(name, index) or self._refuse_index(node, name, index)
        if len(items) > MAX_INDICES:
            raise self.error(node, f"'{name}' has {len(items)} indices, and the limit is {MAX_INDICES}.")
        indices = tuple(self.value(item, depth + 1, in_index=True) for item in items)
        index = ", ".join(map(str, indices))
        if not all(map(self._is_integer, indices)):
            self._refuse_index(node, name, index)
        if any(abs(x.whole_number() or 0) > MAX_CONSTANT for each in indices for x in each.walk()):
            raise self.error(node, "a constant in an index must be less than 2^31.")
        return self._plain(name, index) or Node("indexed", indices, name)

    def reduction(self, node: ast.expr) -> tuple[str, ast.expr] | None:
        """The function and its argument, if `node` is one."""
        match node:
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in REDUCTIONS:
                return (name, argument) if self._is_ours(name) else None
        return None

    def error(self, node: ast.expr | ast.stmt, reason: str) -> ProgramError:
        return ProgramError(self._source.position(node), reason)

    def _is_ours(self, function: str) -> bool:
        return self._dialect.has_programs and function not in self._own

    def _name(self, node: ast.expr, name: str, in_index: bool) -> Node:
        if name in self._dialect.terms or (in_index and name == "e" and "group" in self._dialect.kinds):
            return Node("term", text=name)
        if name not in self._assigned:
            self._check_name(node, name)
            return self._plain(name, None) or self._refuse_index(node, name, None)
        if name not in self.done:
            raise self.error(node, f"'{name}' is used before it is set.")
        if self.done[name].kind != "local":
            raise self._not_an_operand(node, name)
        return self._inlined(node, name) if in_index else Node("local", text=name)

    def _inlined(self, node: ast.expr, name: str) -> Node:
        """An index is computed apart from the statements, so it holds the expressions of its locals."""
        pending, count = [self.done[name].value], 0
        while pending:
            for x in pending.pop().walk():
                pending += [self.done[x.text].value] if x.op == "local" else []
                if (count := count + 1) > MAX_NODES:
                    raise too_deep(self._source.position(node))
        return self.done[name].value.rebuilt(lambda x: self._inlined(node, x.text) if x.op == "local" else x)

    def _read(self, node: ast.Subscript, name: str, depth: int) -> Node:
        if name == "acc" and self._dialect.has_programs:
            if (which := _SPELLINGS.get(str(self.value(node.slice, depth + 1)) if _is_sum(node) else "")) is None:
                raise self.error(node, f"'acc' is reserved, and takes no index but in {' and '.join(INTERLEAVED)}.")
            return Node("term", text=INTERLEAVED[which])
        array = self.array(node, name, depth)
        if name not in self._assigned:
            return array
        if not (earlier := self.done.get(name)):
            raise self.error(node, f"'{name}' is used before it is set. An output cannot also be an operand.")
        if earlier.kind == "local":
            raise self.error(node, f"'{name}' is a local, and takes no index.")
        if earlier.kind != "block" or earlier.target.args != array.args:
            raise self._not_an_operand(node, name)
        return earlier.target

    def _not_an_operand(self, node: ast.expr, name: str) -> ProgramError:
        earlier = self.done[name]
        if earlier.kind == "block":
            return self.error(node, f"'{name}' can be read back only as it was written: {earlier.target}.")
        if not earlier.reduction:
            return self.error(
                node,
                f"'{name}' is an output, and cannot also be an operand. Keep its value in a local. To update an array"
                " in place, pass it under two names.",
            )
        return self.error(
            node,
            f"'{earlier.target}' is complete only when every tile is, so it cannot be read back; only [m, n // G] can."
            f" Use two calls: return '{name}' from this one, and pass it to the next as an operand.",
        )

    def _check_name(self, node: ast.expr, name: str) -> None:
        if name in (*self._dialect.reserved, *self._dialect.terms, *RESERVED_FUNCTIONS) or name.startswith("_"):
            raise self.error(
                node, f"'{name}' is reserved and cannot name an operand or an output. Choose another name."
            )

    def _plain(self, name: str, index: str | None) -> Node | None:
        written = "" if index is None else f"[{index or '()'}]"
        return next((Node(kind, text=name) for kind in self._dialect.kinds if INDICES.get(kind) == written), None)

    def _refuse_index(self, node: ast.expr, name: str, index: str | None) -> Node:
        written = name if index is None else f"{name}[{index or '()'}]"
        raise self.error(node, f"'{written}' has an unknown index. Write {self._dialect.indices.format(name)}.")

    def _is_integer(self, node: Node) -> bool:
        """An array counts, because its type is checked once that is known."""

        def holds_integers(leaf: Node) -> bool:
            if leaf.op == "local" and leaf.text not in self._integer_locals:
                self._integer_locals[leaf.text] = self._is_integer(self.done[leaf.text].value)
            return self._integer_locals[leaf.text] if leaf.op == "local" else leaf.op != "scalar"

        return node.is_integer(holds_integers)

    def _division(self, node: ast.expr, division: Node) -> Node:
        if not 0 < (division.args[1].whole_number() or 0) <= MAX_CONSTANT or not self._is_integer(division.args[0]):
            raise self.error(
                node,
                f"'{division.op}' takes an integer, such as m, n or an element of an integer array, and a positive"
                " whole constant. For other numbers there is floor(x / y).",
            )
        return division._replace(args=(division.args[0], Node("number", text=str(division.args[1].whole_number()))))

    def _missing_arguments(self, node: ast.Call, name: str) -> int:
        if self.reduction(node):
            raise self.error(
                node,
                f"{name} of one argument is a reduction, which must be the whole right side of an output that has the"
                f" indices to keep, as in total[m] = {name}(...).",
            )
        known = dict.fromkeys(REDUCTIONS * self._dialect.has_programs, (1, 1)) | FUNCTIONS | self._own
        if name not in known:
            hint = suggestion(name, [*known, *ROTATIONS * self._dialect.has_programs])
            raise self.error(node, f"unknown function '{name}'. {hint}")
        fewest, most = known[name]
        if not fewest <= len(node.args) <= most:
            count = str(most) if fewest == most else f"{fewest} or {most}"
            raise self.error(node, f"{name} takes {count} argument{'s' * (most > 1)}, not {len(node.args)}.")
        return most - len(node.args)

    def _rotation(self, node: ast.Call, name: str, depth: int) -> Node:
        parameters = ("x", "width", "period")[: 3 if name == "rotate_half" else 1]
        given = dict(zip(parameters, node.args, strict=False)) | {str(x.arg): x.value for x in node.keywords}
        if len(given) < len(node.args) + len(node.keywords) or not {*parameters[:2]} <= given.keys() <= {*parameters}:
            raise self.error(node, "write rotate_pairs(x), rotate_half(x, width) or rotate_half(x, width, period=p).")
        args = tuple(self.value(given.get(x) or given["width"], depth + 1) for x in parameters)
        width, period = [x.whole_number() or 0 for x in args[1:]] or (2, 2)
        if width % 2 or not 0 < width <= period:
            raise self.error(node, "the width must be an even constant, and the period a constant that is no smaller.")
        return Node(name, (args[0], *(Node("number", text=str(x)) for x in (width, period)[: len(args) - 1])))


def _is_sum(node: ast.Subscript) -> bool:
    return isinstance(node.slice, ast.BinOp)
