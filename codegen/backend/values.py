"""The nodes of a region, as its epilogue knows them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .layers import aten

CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
VIEWS = (*RESHAPES, aten.permute.default)
ALIASES = (CONVERT, aten.clone.default, aten.alias.default)
AS_STORED = "cutlass_codegen_as_stored"  # in the meta of a conversion from 16 bits that must see them rounded


class Value(NamedTuple):
    """A node of the region. With its channels moved last, it is the layer's result, reshaped."""

    name: str  # of the local that holds it
    channels: int
    views: tuple[Any, ...] = ()  # that take the layer's result to its shape
    statement: str = ""  # that sets the local, or reduces it
    operands: tuple["Operand", ...] = ()
    reduced: str = ""  # the index that a reduction keeps


class Operand(NamedTuple):
    name: str
    node: Node
    kind: str  # its indices
    channels: int  # counted from the end
    half: int | None = None  # of its channels, if it goes with `gate` or with `up`


class Output(NamedTuple):
    """Several nodes may be one, in other shapes. A copy is another, since the caller may write to it."""

    local: str
    dtype: Any
    base: Node


def output_of(node: Node, values: dict[Node, Value]) -> Output:
    while node.target in (*VIEWS, aten.alias.default):
        node = node.args[0]
    return Output(values[node].name, node.meta["val"].dtype, node)


def operands_of(values: dict[Node, Value]) -> list[Operand]:
    return [*dict.fromkeys(x for value in values.values() for x in value.operands)]


def leaving(values: dict[Node, Value]) -> list[Node]:
    """Those that the rest of the graph uses."""
    return [node for node in values if any(user not in values for user in node.users)]


def call_after(place: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """A new node, whose first argument is a tensor."""
    with place.graph.inserting_after(place), arguments[0].meta["val"].fake_mode:
        node = place.graph.call_function(target, arguments, keywords)
        node.meta["val"] = target(*torch.fx.map_arg(arguments, lambda x: x.meta["val"]), **keywords)
    return node


def same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and bool(statically_known_true(sym_eq(tuple(first), tuple(second))))
