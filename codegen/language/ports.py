"""A program's ports, which are the parameters of its C++ function, and the pass that each belongs to.

`epilogue/program.cuh` says what a pass is.
"""

import collections
import functools
from typing import NamedTuple

from cutlass_codegen.runtime.epilogue import MAIN, Epilogue, Node, rotation_of


class Port(NamedTuple):
    node: Node  # an operand, `m` or `n`, a rotation, or the target of a named output
    name: str  # in C++. The prefixes keep a user's names from meeting ours.
    in_pass: int
    is_output: bool = False


class Ports(NamedTuple):
    by_node: dict[Node, Port]  # in the order of the parameters
    last_pass: int


@functools.lru_cache(maxsize=1024)
def ports_of(program: Epilogue) -> Ports:
    statements = {x.name: x for x in program.statements if x.kind in ("local", "block")}

    @functools.cache
    def ready(node: Node) -> int:
        """The first pass that can compute it."""
        if node.op in ("local", "block"):
            return ready(statements[node.text].value) + (node.op == "block")
        return max(map(ready, node.args * (node.op != "indexed")), default=0) + bool(rotation_of(node))

    # A matrix is written in the last pass, after its operands have been read, so that it may be one of them.
    last = max(ready(x.value) for x in program.statements)
    passes = {x.target: ready(x.value) if x.reduction else last for x in program.statements}
    first_use: dict[Node, int] = {}

    def need(node: Node, when: int) -> None:
        if when < first_use.get(node, last + 1):
            first_use[node] = when
            if node.op == "local":
                need(statements[node.text].value, when)
            for arg in node.args * (node.op not in ("indexed", "block")):
                need(arg, ready(arg) if rotation_of(node) else when)

    for statement in program.statements:
        need(statement.value, passes[statement.target])

    ports, uses = dict[Node, Port](), collections.Counter[str]()
    for statement in program.statements:
        for node in statement.nodes(into_indices=False):
            if node in ports:
                continue
            uses[key := f"{node.op}()" if rotation_of(node) else node.text] += 1
            number = str(uses[key]) * (uses[key] > 1)
            if rotation_of(node):
                ports[node] = Port(node, node.op + number, ready(node.args[0]))
            elif node.is_operand or (node.op == "term" and node.text in ("m", "n")):
                ports[node] = Port(node, f"x{number}_{node.text}" if node.is_operand else node.text, first_use[node])
        if statement.kind != "local" and statement.name != MAIN:
            name = f"{statement.reduction or 'x'}_{statement.name}"
            ports[statement.target] = Port(statement.target, name, passes[statement.target], is_output=True)
    return Ports(ports, last)
