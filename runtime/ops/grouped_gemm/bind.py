"""The arguments that a grouped product's kernel takes beside a GEMM's, and how they are worked out."""

from typing import NamedTuple

from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...helpers import repack
from ...helpers.reorder import Owners, Table, reordered
from ...integers import ceil_div, minimum
from ...planning.arguments import Bytes, Indices, Int32, Int64, Mapped, Values, named
from ...planning.call import Operands
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import View
from ...product import bind as dense
from ...product import cost, nibbles
from ...product.choose import usable
from ...product.outputs import Outputs
from ...product.ports import Targets, allow_in_place, operands_of
from ...product.reductions import Reductions
from ...product.scales import bind_scales
from ...product.schedule import Problem
from ...product.spec import spec_of, tiling_of
from .choose import parts_of
from .infer import Alone, Product
from .route import TileTable, most_entries, route


class GatheredRows(NamedTuple):
    """A, where Hopper's kernel gathers it without TMA. The stride is in bytes."""

    a_data: Bytes
    a_stride: Int64


class Routing(NamedTuple):
    """`sources` says which row of A each sorted row is, and `targets` which row of the output. Null means in order."""

    sources: Indices
    picks: Int32
    repeats: Int32
    targets: Indices


class Listed(NamedTuple):
    """The tiles, as the routing kernel has listed them."""

    table: Table
    entries: Indices


class Walk(NamedTuple):
    """How the workers take those tiles in turn."""

    height: Int32
    tiles_n: Int32
    k_tiles: Int32
    workers: Int32


class Cutting(NamedTuple):
    most_splits: Int32  # into which the device may cut a tile along K
    sorted: Int32


def bind_alone(planner: Planner, chosen: tuple[Alone, Selection]) -> Outcome:
    (product, x, indices, outputs, picks, repeats), selection = chosen
    groups = product.w.shape[0]
    order, (table,) = route(
        planner, indices, product.rows, groups, repeats if product.routed else None, [selection.kernel]
    )
    allow_in_place(planner, product.formula, _spread(product), outputs)
    blocks = launch(planner, product, selection.kernel, table, x, outputs, Routing(order, picks, repeats, order))
    return Outcome(selection.kernel, blocks, selection.us, "grouped", selection.sizes)


def launch(
    planner: Planner, product: Product, kernel: Kernel, table: TileTable, x: View, outputs: Outputs, routing: Routing
) -> int:
    """Returns its count of blocks."""
    spec, rows, (groups, depth, columns) = spec_of(kernel), product.rows, product.w.shape
    tiles_n = ceil_div(columns, spec.tile[1] * spec.cluster[1])
    if (most_tiles := most_entries(rows, groups, table.height) * tiles_n) >= 2**30:
        raise ArgumentError("the output has too many tiles; the limit is 2^30.")
    is_sorted = bool(routing.sources or routing.targets)

    x, quantized = repack.as_rows(planner, x), product.quantized
    of_x, of_w = product.scales
    of_x, values = of_x and of_x._replace(view=repack.as_rows(planner, of_x.view)), Values()
    if quantized and product.types.format.nibbles:
        x, of_x, values = nibbles.prepare(planner, x, quantized, Owners(*table, rows, 1, groups), 0, of_x, routing[:3])
        routing, depth = routing._replace(sources=None), x.shape[-1]
    elif quantized and quantized.order:
        x = reordered(planner, x, quantized.order, Owners(*table, rows, 1, groups), *routing[:3])
        routing = routing._replace(sources=None)
    x = x if usable(x) else repack.packed_copy(planner, x)
    x = x if depth else planner.scratch("x", (1, 1), (0, 0), x.dtype)
    x = x.broadcast((1, *x.shape))
    values |= named(dense.MappedMatrix(None if routing.sources else Mapped(x), None, 0), "a")
    values |= named(dense.StridedMatrix.of(x), "a")  # which has the fields of `GatheredRows` too
    if quantized:
        values |= quantized.bind(planner, kernel, product.formula.b_parts)
    else:
        for prefix, part in zip(dense.B_PARTS, parts_of(product), strict=False):
            values |= dense.matrix(planner, kernel, prefix, part, k_major=spec.layout["b"] == "col")
    values |= bind_scales(planner, (of_x, of_w and of_w.broadcast((groups,))), depth)
    operands = _spread(product)
    for name, kind in product.formula.operands:
        if isinstance(operand := operands[name], View) and kind in ("row", "element"):
            operands[name] = repack.as_rows(planner, operand, contiguous=kind == "element")
    values |= operands_of(planner, product.formula, operands, outputs)
    reductions = Reductions(planner, product.formula, targets := Targets(planner, product.formula, outputs))
    values |= targets.values() | reductions.values(kernel, (1, rows, product.shape[-1]), None)

    workers, tiling = dense.workers_of(planner, kernel), tiling_of(kernel)
    most_splits = 1
    may_cut = spec.schedule != "data_parallel" and not planner.invariant
    if may_cut and not (is_sorted and 2 * ceil_div(rows, table.height) * tiles_n > workers * spec.abreast):
        most_splits = cost.most_splits(
            Problem(*spec.tile[:2], depth, 1, product.types.out_bytes), tiling, planner.device
        )
    parts = minimum(workers, most_splits * most_tiles) if most_splits > 1 else 0  # one from each worker, at most
    planner.launch(
        kernel,
        workers * kernel.launch.cluster,
        values,
        named(routing),
        named(dense.Sizes(rows, product.shape[-1], depth)),
        named(Listed(table.table, table.entries)),
        named(Walk(table.height, tiles_n, ceil_div(depth, spec.tile[2]) or 1, workers)),
        named(Cutting(most_splits, is_sorted)),
        dense.scratch(planner, tiling, parts, parts),
    )
    reductions.finish()
    targets.copy_out()
    return workers * kernel.launch.cluster


def _spread(product: Product) -> Operands:
    """Gives each operand that goes by row the output's axes, and each other array the axes `[E, 1, N]`."""
    operands, shape = dict(product.operands), product.shape
    for name, kind in product.formula.plain_arrays:
        if not isinstance(view := operands[name], View):
            continue
        if kind == "element":
            operands[name] = view.broadcast(shape)
        elif kind == "row":
            operands[name] = view.reshaped(shape, (*view.broadcast(shape[:-1]).strides, 0))
        else:
            strides = view.broadcast(view.shape).strides
            by_group, by_column = strides[0] * (kind != "column"), strides[-1] * (kind != "group")
            operands[name] = view.reshaped((product.w.shape[0], 1, shape[-1]), (by_group, 0, by_column))
    return operands
