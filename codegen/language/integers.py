"""Which parts of a program are computed in integers, and so are exact. The kernel and the reference both ask here."""

from collections.abc import Mapping

from cutlass_codegen.runtime.dtypes import INTEGERS
from cutlass_codegen.runtime.epilogue import COMPARISONS, Epilogue, Node


class Integers:
    def __init__(self, program: Epilogue, operand_types: Mapping[str, str]) -> None:
        self._names = {*program.integers, *(name for name, dtype in operand_types.items() if dtype in INTEGERS)}
        for name, value in program.locals.items():
            self._names |= {name} if self.holds(value) else set()

    def holds(self, node: Node) -> bool:
        """Whether its value is an integer."""
        return node.is_integer(lambda leaf: leaf.text in self._names)

    def compute(self, node: Node) -> bool:
        """Whether its arguments must be taken as integers, even where a float is wanted of it."""
        return node.op in ("//", "%") or (node.op in COMPARISONS and all(map(self.holds, node.args)))
