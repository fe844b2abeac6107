"""The arguments and the scratch of an epilogue's reductions, and the launches that end some of them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..core.manifest import Kernel
from ..epilogue import Epilogue, Statement
from ..helpers import total
from ..integers import ceil_div, gcd, maximum, minimum, round_up
from ..planning.arguments import Counters, Floats, Int32, Int64, Named, OutputElements, Values, named
from ..planning.planner import Planner
from ..planning.views import View, dense_strides
from ..tracing import folded, where
from .outputs import Outputs
from .ports import Targets
from .schedule import Schedule, Tiling
from .spec import Strip, row_run_of, strip_of


class Totals(NamedTuple):
    """Where a reduction along rows goes."""

    data: Annotated[OutputElements, Named("x_{}")]
    stride: Annotated[Int64, Named("stride_{}")]
    batch_stride: Annotated[Int64, Named("batch_stride_{}")]
    block_stride: Annotated[Int64, Named("block_stride_{}")]


class PartialResults(NamedTuple):
    data: Annotated[Floats, Named("partials_{}")]


class RowSharers(NamedTuple):
    """This group and the next two are as the headers in `epilogue/` describe them."""

    row_counters: Counters
    row_sharers: Int32
    row_strips: Int32
    row_pitch: Int64
    batch_rows: Int32
    batch_sharers: Int32


class ColumnStrides(NamedTuple):
    column_pitch: Int64
    column_batch_pitch: Int64


class Carrying(NamedTuple):
    carry_period: Int32
    carry_end: Int32


class Reductions:
    def __init__(self, planner: Planner, formula: Epilogue, targets: Targets) -> None:
        self._planner, self._formula, self._targets = planner, formula, targets
        self._later: list[tuple[View, Sequence[Statement]]] = []  # for the helper kernel

    def values(self, kernel: Kernel, shape: tuple[int, int, int], walk: tuple[Schedule, Tiling] | None) -> Values:
        """`shape` is the kernel's batches, M and N. A grouped product has no `walk`: the device lists its tiles."""
        values: Values = {}
        for statement in self._of("block"):
            values |= _totals(statement, self._targets.matrices[statement.name])
        if self._of("row", "device_scalar"):
            values |= self._along_rows(kernel, *shape, grouped=not walk)
        if self._of("column"):
            values |= self._along_columns(strip_of(kernel), *shape, walk=walk)
        return values

    def finish(self) -> None:
        for partials, statements in self._later:
            targets = [self._targets.matrices[x.name] for x in statements]
            total.reduce_rows(self._planner, partials, [x.reduction for x in statements], targets)

    def _along_rows(self, kernel: Kernel, batches: int, m: int, n: int, grouped: bool) -> Values:
        """The batches of a convolution are its groups of channels, and all of them share each row."""
        groups, across = self._targets.groups, ceil_div(n, row_run_of(kernel))
        batches, sharers, batch_rows = batches // groups, across * groups, round_up(m, 16)
        rows = where(sharers > 1, batches * batch_rows, 0)
        counters = self._planner.scratch("counters", (rows // (1 if grouped else 16),), (1,), "int64")
        by_batch = (0, across) if groups > 1 else (batch_rows, 0)
        values = named(RowSharers(counters, sharers, ceil_div(n, strip_of(kernel).columns) * groups, rows, *by_batch))
        for statement in self._of("row"):
            values |= _totals(statement, self._targets.matrices[statement.name])
        if whole := self._of("device_scalar"):
            self._later.append((by_row := self._scratch(len(whole), batches, m, 1), whole))
            for index, statement in enumerate(whole):
                values |= _totals(statement, by_row.at(index).broadcast(by_row.shape[1:]))
        for statement in self._of("row", "device_scalar"):
            values |= named(PartialResults(self._scratch(rows * sharers)), statement.name)
        return values

    def _along_columns(
        self, strip: Strip, batches: int, m: int, n: int, walk: tuple[Schedule, Tiling] | None
    ) -> Values:
        rows, carrying = _carrying(*walk, strip, m) if walk else (m, Carrying(0, 0))
        statements = self._of("column")
        partials = self._scratch(len(statements), batches, rows, round_up(n, 32)).narrowed(-1, 0, n)
        self._later.append((partials, statements))
        values = named(ColumnStrides(*partials.strides[2:0:-1])) | named(carrying)
        for index, statement in enumerate(statements):
            values |= named(PartialResults(partials.at(index)), statement.name)
        return values

    def _of(self, *kinds: str) -> list[Statement]:
        return [x for x in self._formula.statements if x.kind in kinds]

    def _scratch(self, *shape: int) -> View:
        return self._planner.scratch("partial results", shape, dense_strides(shape), "fp32")


def reduce_nothing(planner: Planner, formula: Epilogue, outputs: Outputs) -> None:
    """Where a product has no elements, a reduction may still have some. Each is its function's identity."""
    if statements := [x for x in formula.named_outputs if x.reduction and outputs.views[x.name].elements]:
        targets = Targets(planner, formula, outputs)
        for statement in statements:
            view = targets.matrices[statement.name]
            view = view.transposed() if statement.kind == "row" else view
            nothing = planner.scratch("nothing", (1, view.shape[0], 0, view.shape[2]), (0,) * 4, "fp32")
            total.reduce_rows(planner, nothing, [statement.reduction], [view])
        targets.copy_out()


def _totals(statement: Statement, view: View) -> Values:
    return named(Totals(view, view.strides[1], view.strides[0], view.strides[2]), statement.name)


class _Rows(NamedTuple):
    rows: int
    carrying: Carrying


@folded
def _carrying(schedule: Schedule, tiling: Tiling, strip: Strip, m: int) -> _Rows:
    """The rows of partial results. Where whole tiles are taken row by row, a warp comes back to the same columns."""
    height, tiles_n = tiling.tile[0] * tiling.cluster[0], schedule.tiles_n
    period = schedule.workers // gcd(schedule.workers, tiles_n) * (1 + tiling.pingpong) * height
    end = minimum(schedule.whole_tiles // tiles_n, schedule.tiles_m) * height
    row_by_row = tiles_n == 1 or (schedule.along_n and schedule.band >= tiles_n)
    if end <= period or not row_by_row or (schedule.shared_tiles and schedule.batches > 1):
        period = end = 0
    return _Rows(strip.count_down(period + maximum(m - end, 0)), Carrying(period, end))
