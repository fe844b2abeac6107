"""A config's own functions. A kernel calls their CUDA, and everything else sees their reference expression."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, StrictStr

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.errors import ArgumentError
from cutlass_codegen.runtime.epilogue import Dialect, Node

from .fields import Name, Section


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names or len({*names}) < len(names):
        raise ValueError("expected one or more different names.")
    return names


class Function(Section):
    """A function of fp32 values, for epilogues and scores."""

    args: Annotated[tuple[Name, ...], AfterValidator(_distinct)] = ("x",)
    cuda: StrictStr
    """An expression, or statements that return."""
    reference: StrictStr
    """The same in the language of epilogues, which `codegen verify` compares with."""

    @property
    def body(self) -> str:
        code = re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", "", self.cuda).strip()
        return self.cuda.strip() if re.search(r"\breturn\b", code) else f"return {code.rstrip(';')};"

    def tree(self) -> Node:
        """Raises ArgumentError."""
        return epilogue.parse_tree(self.reference, Dialect("reference", self.args, (), (), "only its args"))


def parse(source: Any, dialect: Dialect, functions: Mapping[str, Function]) -> Node | None:
    """The tree of an epilogue or a score, if it calls any of the functions."""
    if not isinstance(source, str) or not functions:
        return None
    own = tuple((name, len(function.args)) for name, function in functions.items())
    tree = epilogue.parse_tree(source, dialect._replace(functions=own))
    if not any(node.op in functions for node in tree.walk()):
        return None
    # A kernel is given the operands of the expanded expression, and its CUDA reads those of this one.
    if lost := _names(tree) - _names(expanded(tree, functions)):
        raise ArgumentError(
            f"'{min(lost)}' is only an argument that a function's reference does not use. Use it there."
        )
    return tree


def _names(tree: Node) -> set[str]:
    return {str(node) for node in tree.walk() if node.op in epilogue.INDICES or node.text in ("acc", "gate", "up")}


def expanded(node: Node, functions: Mapping[str, Function], values: Mapping[str, Node] | None = None) -> Node:
    """With each call replaced by its reference."""
    if values and node.op == "term":
        return values[node.text]
    args = tuple(expanded(arg, functions, values) for arg in node.args)
    if args and (function := functions.get(node.op)):
        node = expanded(function.tree(), {}, dict(zip(function.args, args, strict=True)))
        if any(count > epilogue.MAX_NODES for count, _ in enumerate(node.walk())):
            raise ArgumentError(f"with its references, the expression is over the limit of {epilogue.MAX_NODES} terms.")
        return node
    return node._replace(args=args)
