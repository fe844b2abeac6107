"""Copies attention's V from fp8 to fp16."""

from typing import Annotated, NamedTuple

from ..integers import ceil_div
from ..planning.arguments import Address, Int32, Int64, named, pointer_to
from ..planning.planner import Planner
from ..planning.views import View, dense_strides

_VECTOR = 8
_BLOCK_ELEMENTS = 8192


class Heads(NamedTuple):
    """The strides are in vectors."""

    source: Annotated[Address, pointer_to("const uint2")]
    batch_stride: Int64
    head_stride: Int64
    key_stride: Int64
    batches: Int32
    heads: Int32
    keys: Int32
    vectors: Int32


class Widened(NamedTuple):
    e5m2: Int32
    target: Annotated[Address, pointer_to("uint4")]


def widened(planner: Planner, v: View) -> View:
    """`v` has aligned rows. One that every batch shares, as packed sequences do, is copied once."""
    v = v if v.strides[0] else v.narrowed(0, 0, 1)
    target = planner.scratch(v.name, v.shape, dense_strides(v.shape), "fp16").broadcast(v.shape)
    batch_stride, head_stride, key_stride = (stride // _VECTOR for stride in v.strides[:3])
    batches, heads, keys, columns = v.shape
    planner.launch(
        planner.helper("widen"),
        planner.looping_blocks(ceil_div(v.elements, _BLOCK_ELEMENTS)),
        named(Heads(v, batch_stride, head_stride, key_stride, batches, heads, keys, columns // _VECTOR)),
        named(Widened(v.dtype == "e5m2", target)),
    )
    return target
