"""Batch norm's statistics in training, rewritten as two sums that a convolution's epilogue can take.

The variance is then a difference, which cancels where a channel's mean dwarfs its spread. In fp32 that loses less than
rounding the convolution's result to 16 bits already has, so only those are rewritten.
"""

import math
import operator

from torch.fx import Node

from .layers import FLOATS, aten
from .values import AS_STORED, CONVERT, call_after


def split_variances(convolution: Node) -> None:
    result, (*_, transposed, _, groups) = convolution.meta["val"], convolution.args
    if transposed or groups > 1 or result.dtype not in FLOATS[:2] or not isinstance(result.numel(), int):
        return
    rows = [0, *range(2, result.ndim)]
    for wide in [x for x in convolution.users if x.target is CONVERT and x.meta["val"].dtype == FLOATS[2]]:
        for node in [x for x in wide.users if x.target is aten.var_mean.correction]:
            plain = node.args[1:] == (rows,) and node.kwargs == {"correction": 0, "keepdim": True}
            if plain and all(x.target is operator.getitem for x in node.users):
                wide.meta[AS_STORED] = True  # or a constant channel would differ from its own mean
                _split(node, wide, rows)


def _split(node: Node, x: Node, rows: list[int]) -> None:
    def mean_of(terms: Node, place: Node) -> Node:
        total = call_after(place, aten.sum.dim_IntList, terms, rows, True)
        return call_after(total, aten.div.Tensor, total, math.prod(x.meta["val"].shape[axis] for axis in rows))

    mean = mean_of(x, node)
    squares = call_after(mean, aten.mul.Tensor, x, x)
    mean_square = mean_of(squares, squares)
    squared_mean = call_after(mean_square, aten.mul.Tensor, mean, mean)
    difference = call_after(squared_mean, aten.sub.Tensor, mean_square, squared_mean)
    results = call_after(difference, aten.clamp_min.default, difference, 0), mean
    for item in [*node.users]:
        item.replace_all_uses_with(results[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
