"""Launches the kernel that ends the reductions into `[n]` and `[()]`, from the partial results of a product."""

from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import FLOATS
from ..epilogue import REDUCTIONS
from ..integers import ceil_div, maximum
from ..planning.arguments import Floats, Int32, Int64, OutputBytes, named
from ..planning.planner import Planner
from ..planning.views import View, dense_strides
from ..tracing import where

TARGETS = 4  # of one launch
_LOADS = 12  # that a thread has in flight
_MOST_ROUNDS = 4  # of those, beyond which a second launch costs less


class Partials(NamedTuple):
    partials: Floats
    row_stride: Int64
    batch_stride: Int64
    reduction_stride: Int64
    reductions: Int32
    batches: Int32
    rows: Int32
    columns: Int32
    pieces: Int32
    piece_rows: Int32
    across: Int32  # the columns of a block


class Target(NamedTuple):
    data: OutputBytes
    type: Int32  # an index into `FLOATS`
    reducer: Int32  # and one into `REDUCTIONS`
    column_stride: Int64
    piece_stride: Int64
    batch_stride: Int64


def reduce_rows(planner: Planner, partials: View, reducers: Sequence[str], targets: Sequence[View]) -> None:
    """From `[reduction, batch, row, column]` into a `[batch, 1, column]` for each reduction."""
    count, batches, rows, columns = partials.shape
    # Whole lines are read best, but few columns need narrow blocks if many SMs are to share them.
    each = ceil_div(count * batches * columns, planner.device.sms)
    across = 1 if columns == 1 else where(rows <= 32 * _LOADS, 32, where(each > 16, 32, where(each > 8, 16, 8)))
    at_once = _LOADS * planner.helper("total").launch.block // across
    if rows > _MOST_ROUNDS * at_once and count * batches * ceil_div(columns, across) < planner.device.sms:
        shape = count, batches, ceil_div(rows, at_once), columns
        pieces = planner.scratch("partial results", shape, dense_strides(shape), "fp32")
        _launch(planner, partials, reducers, [pieces.at(index) for index in range(count)], across, at_once)
        partials = pieces
    _launch(planner, partials, reducers, targets, across, maximum(partials.shape[2], 1))


def _launch(
    planner: Planner, partials: View, reducers: Sequence[str], targets: Sequence[View], across: int, piece_rows: int
) -> None:
    described = [
        Target(x, FLOATS.index(x.dtype), REDUCTIONS.index(reducer), *x.strides[::-1])
        for reducer, x in zip(reducers, targets, strict=True)
    ]
    (_, batches, rows, columns), pieces = partials.shape, targets[0].shape[1]
    for first in range(0, len(described), TARGETS):
        own = described[first : first + TARGETS]
        sizes = len(own), batches, rows, columns, pieces, piece_rows, across
        planner.launch(
            planner.helper("total"),
            planner.looping_blocks(len(own) * batches * pieces * ceil_div(columns, across)),
            named(Partials._make((partials.at(first), *partials.strides[2::-1], *sizes))),
            *(named(own[index % len(own)], f"target{index}") for index in range(TARGETS)),
        )
