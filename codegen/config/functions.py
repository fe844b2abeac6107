"""A config's own functions. A kernel calls their CUDA, and everything else sees their reference expression."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, StrictStr

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.errors import ArgumentError
from cutlass_codegen.runtime.epilogue import Dialect, Epilogue, Node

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
    derivative: StrictStr | tuple[StrictStr, ...] | None = None
    """For `backward`: its derivative in that language, or a list with one for each argument."""

    @property
    def body(self) -> str:
        code = re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", "", self.cuda).strip()
        return self.cuda.strip() if re.search(r"\breturn\b", code) else f"return {code.rstrip(';')};"

    def tree(self) -> Node:
        """Raises ArgumentError."""
        return self._read("reference", self.reference)

    def slopes(self) -> list[Node]:
        """Raises ArgumentError."""
        texts = [self.derivative] if isinstance(self.derivative, str) else self.derivative or ()
        if self.derivative is not None and len(texts) != len(self.args):
            raise ArgumentError(f"derivative needs an expression for each of the args: {', '.join(self.args)}.")
        return [self._read("derivative", text) for text in texts]

    def partials(self, call: Node) -> list[Node]:
        if self.derivative is None:
            raise ArgumentError(f"the function '{call.text}' has no derivative. Give it one, beside its reference.")
        return [self.applied(tree, call.args) for tree in self.slopes()]

    def applied(self, tree: Node, arguments: Sequence[Node]) -> Node:
        values = dict(zip(self.args, arguments, strict=True))
        return tree.rebuilt(lambda x: values[x.text] if x.op == "term" else x)

    def _read(self, key: str, text: str) -> Node:
        return epilogue.read(text, Dialect(key, self.args, (), (), "only its args"))[0].value


def dialect_with(dialect: Dialect, functions: Mapping[str, Function]) -> Dialect:
    return dialect._replace(functions=tuple((name, len(function.args)) for name, function in functions.items()))


def parse(source: Any, dialect: Dialect, functions: Mapping[str, Function]) -> Epilogue | None:
    """Checks an epilogue or a score, and returns it if it calls any of the functions."""
    if not isinstance(source, str):
        return None
    program = epilogue.parse(source, dialect_with(dialect, functions))
    if not any(node.op == "own" for node in program.nodes()):
        return None
    # A kernel is given the operands of the expanded program, and its CUDA reads those of this one.
    if lost := _names(program) - _names(_expanded(program, functions)):
        raise ArgumentError(
            f"'{min(lost)}' is only an argument that a function's reference does not use. Use it there."
        )
    return program


def expanded(program: Epilogue, functions: Mapping[str, Function]) -> str:
    """With each call replaced by its reference."""
    return _expanded(program, functions).text


def _names(program: Epilogue) -> set[str]:
    nodes = (
        x for x in program.nodes() if x.is_operand or (x.op == "term" and x.text.startswith(("acc", "gate", "up")))
    )
    return {*map(str, nodes), *(f"a rotation of period {period}" for _, period in program.rotations)}


def _expanded(program: Epilogue, functions: Mapping[str, Function]) -> Epilogue:
    def replaced(node: Node) -> Node:
        if node.op != "own":
            return node
        node = functions[node.text].applied(functions[node.text].tree(), node.args)
        if any(count > epilogue.MAX_NODES for count, _ in enumerate(node.walk())):
            raise ArgumentError(f"with its references, the expression is over the limit of {epilogue.MAX_NODES} terms.")
        return node

    return Epilogue(tuple(dataclasses.replace(x, value=x.value.rebuilt(replaced)) for x in program.statements))
