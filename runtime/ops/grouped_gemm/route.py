"""Launches the helper that sorts rows by expert, and lists the tiles of up to two grouped products."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ...core.manifest import Kernel
from ...integers import minimum
from ...planning.arguments import Address, Bytes, Int32, Int64, Named, OutputIndices, named, pointer_to
from ...planning.planner import Planner
from ...planning.views import View
from ...product.spec import spec_of

_ENTRY_WORDS = 4


class Assignments(NamedTuple):
    """Each token's experts, or where each group ends."""

    indices: Bytes
    wide: Int32  # they are int64
    columns: Int32
    row_stride: Int64
    column_stride: Int64


class Sorting(NamedTuple):
    rows: Int32
    repeats: Int32
    groups: Int32
    order: OutputIndices  # null if the rows are in order already
    bounds: OutputIndices


class TileTable(NamedTuple):
    """An entry for each row of tiles, and the count of those."""

    table: Annotated[Address, pointer_to("Band"), Named("table{}")]
    entries: Annotated[OutputIndices, Named("entries{}")]
    height: Annotated[Int32, Named("height{}")]


def most_entries(rows: int, groups: int, height: int) -> int:
    """Each group may end in a short tile, and so may the rows that belong to none."""
    return rows // height + minimum(groups + 1, rows)


def route(
    planner: Planner,
    indices: View,
    rows: int,
    groups: int,
    repeats: int | None,
    kernels: Sequence[Kernel],
    bounds: View | None = None,
) -> tuple[View | None, list[TileTable]]:
    """Returns the rows in the order of their experts, and a table for each kernel.

    `indices` are experts, each for `repeats` rows. If `repeats` is None they are ends, and there is no order.
    `bounds` gets where each group starts, and where the last ends.
    """
    order = None if repeats is None else planner.scratch("order", (rows,), (1,), "int32")
    tables = []
    for spec in map(spec_of, kernels):
        height = spec.tile[0] * spec.cluster[0] // spec.abreast
        table = planner.words("table", _ENTRY_WORDS * most_entries(rows, groups, height))
        tables.append(TileTable(table, planner.words("entries", 1), height))
    columns, step = (indices.shape[1], indices.strides[1]) if len(indices.shape) > 1 else (1, 0)
    planner.launch(
        planner.helper("route"),
        1,
        named(Assignments(indices, indices.size == 8, columns, indices.strides[0], step)),
        named(Sorting(rows, repeats or 1, groups, order, bounds)),
        *(named(table, str(index)) for index, table in enumerate([*tables, *[TileTable(None, None, 0)] * 2][:2])),
    )
    return order, tables
