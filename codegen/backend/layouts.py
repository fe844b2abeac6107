"""Our results have their channels last, whatever the graph was traced with. This restores the layouts that matter."""

import contextlib
import operator
from typing import Any

import torch
from torch.fx import Node

from .kernels import LeftError, as_traced
from .layers import PRODUCTS, aten, layer_of
from .regions import Region
from .values import call_after

_READERS = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view_as_complex.default, aten.view.dtype)


def pin_layouts(graph: Any) -> None:
    """For the operators that read memory as it lies, and the caller. It comes before the layers are taken."""
    moved, (output,) = set[Node](), graph.find_nodes(op="output")
    for node in graph.nodes:
        if node.target not in PRODUCTS and moved.intersection(node.all_input_nodes):
            moved.add(node)
        with contextlib.suppress(LeftError):
            moved.update(_turned(node))
    read = [node.args[0] for node in graph.nodes if node.target in _READERS]
    read += [output.args[0][index] for index in output.meta.get("user_visible_output_idxs", ())]
    for node in dict.fromkeys(_base(x) for x in read if x in moved and _is_tensor(x)):
        with contextlib.suppress(LeftError):
            _pin(node)


def _turned(node: Node) -> list[Node]:
    """Of the results that a call of ours could give for this layer, those that were traced in another layout."""
    if node.target is aten.convolution_backward.default:
        channels = {x: 1 for x in node.users if x.args[1] < 2}
    else:
        values = Region(node, layer).values if (layer := layer_of(node)) else {}
        channels = {x: value.channels for x, value in values.items() if value.name and not value.reduced}
    traced = {x: as_traced(x.meta["val"]).movedim(axis, -1) for x, axis in channels.items() if _is_tensor(x)}
    return [x for x, tensor in traced.items() if not tensor.is_contiguous()]


def _pin(node: Node) -> None:
    """Inductor drops the copy if it changes nothing."""
    order = as_traced(node.meta["val"]).dim_order()
    if len(order) < 2:
        return
    users = [x for x in node.users if x.op == "output" or x.target in _READERS or _is_view(x)]
    copy = call_after(node, aten.permute.default, node, [*order])
    copy = call_after(copy, aten.clone.default, copy, memory_format=torch.contiguous_format)
    copy = call_after(copy, aten.permute.default, copy, [*map(order.index, range(len(order)))])
    node.replace_all_uses_with(copy, lambda user: user in users)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return node.target is aten._unsafe_view.default or bool(getattr(node.target, "is_view", False))


def _base(node: Node) -> Node:
    return _base(node.args[0]) if _is_view(node) else node
