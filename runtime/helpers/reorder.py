"""Puts the columns of activations in the order of a quantized weight's rows, for a weight that has a `g_idx`."""

from typing import Annotated, NamedTuple

from ..planning.arguments import Address, Bytes, Indices, Int32, Int64, Named, named, pointer_to
from ..planning.planner import Planner
from ..planning.views import View
from . import repack

Table = Annotated[Address, pointer_to("const Band")]


class Rows(NamedTuple):
    """Where each row is read from. With `sources`, they are routed as a grouped product's are."""

    sources: Indices
    source: Bytes
    source_stride: Int64  # in bytes
    picks: Int32
    repeats: Int32


class Owners(NamedTuple):
    """Which of the weight's matrices each row meets: by a grouped product's table, or else `span` rows each in turn."""

    table: Table
    entries: Indices
    height: Int32
    rows: Int32
    span: Int32
    matrices: Annotated[Int32, Named("count")]


class Orders(NamedTuple):
    orders: Indices
    depth: Int32
    target: Annotated[Address, pointer_to("unsigned short")]
    target_stride: Int64


def reordered(
    planner: Planner,
    x: View,
    orders: View,
    owners: Owners,
    sources: View | None = None,
    picks: int = 1,
    repeats: int = 1,
) -> View:
    """`owners.rows` rows of `x [rows, K]`, in scratch."""
    x = x if x.strides[-1] == 1 or x.shape[-1] == 1 else repack.packed_copy(planner, x)
    target = planner.allocate(repack.aligned_rows(x.name, (owners.rows, x.shape[-1]), x.dtype))
    planner.launch(
        planner.helper("reorder"),
        planner.looping_blocks(owners.rows),
        named(Rows(sources, x, x.strides[0] * x.size, picks, repeats)),
        named(owners),
        named(Orders(orders, x.shape[-1], target, target.strides[0])),
    )
    return target
