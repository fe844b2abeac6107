"""The arguments of an attention kernel, and how they are worked out."""

import math
from typing import Annotated, NamedTuple

from ...core.archs import PORTABLE_SKELETON
from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...dtypes import FLOATS
from ...helpers import repack, widen
from ...integers import ceil_div, minimum
from ...planning.arguments import (
    Bytes,
    Counters,
    Elements,
    Float32,
    Floats,
    HostScalar,
    Indices,
    Int32,
    Int64,
    Mapped,
    Named,
    OutputElements,
    TensorMap,
    Values,
    named,
)
from ...planning.planner import Outcome, Planner
from ...planning.views import ALIGNMENT, View, dense_strides
from ...product.ports import OperandData, ScalarOperand
from ...product.scales import NO_SCALES, Blocks
from ...tracing import fixed
from .choose import Chosen, tiling_of, usable
from .cost import best_strategy
from .infer import MAX_HEAD_DIM, Checked
from .schedule import UNBOUNDED, Division, Window, divide
from .spec import SEQUENCE_ARRAYS, spec_of


class BlockMap(NamedTuple):
    """Q, K or V, where TMA loads a tile or a block of it at a time."""

    block: Annotated[TensorMap, Named("{}")]


class RunMap(NamedTuple):
    """K or V, where TMA loads a few keys at a time: from a page, or at the end of a sequence."""

    run: TensorMap


class MapAxes(NamedTuple):
    """Each is 0 where the array repeats along that axis."""

    by_batch: Int32
    by_head: Int32


class QueryBox(NamedTuple):
    query_rows: Int32


class RunBox(NamedTuple):
    run: Int32  # its keys


class Halves(NamedTuple):
    """For a wide head. The kernel reads the cache once if the two addresses are equal."""

    k_start: Bytes
    v_start: Bytes  # null unless V has K's strides
    slots: Int32  # of each half's partial results


class StridedHeads(NamedTuple):
    """Q, K or V, where threads copy it."""

    data: Elements
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Output(NamedTuple):
    """The result, or the log-sum-exp."""

    data: Annotated[OutputElements, Named("{}")]
    batch_stride: Int64
    head_stride: Int64
    query_stride: Int64


class Softmax(NamedTuple):
    scale: Float32


class Sinks(NamedTuple):
    sinks: Bytes
    sink_type: Int32  # an index into `FLOATS`
    sink_stride: Int64


class Sizes(NamedTuple):
    batches: Int32
    queries: Int32
    keys: Int32
    group: Int32


class Pages(NamedTuple):
    page_table_batch_stride: Int64
    page_size: Int32
    pages: Int32  # of the pool


class IndexArray(NamedTuple):
    data: Annotated[Indices, Named("{}")]
    stride: Int32  # in words of 32 bits
    wide: Int32  # the elements are int64


class Tiles(NamedTuple):
    head_tiles: Int32
    pack: Int32
    pack_reciprocal: Int32  # in 16 bits of fraction
    tile_queries: Int32


class Cuts(NamedTuple):
    section: Int32
    whole_tiles: Int32
    splits: Int32
    chunk: Int32


class Tickets(NamedTuple):
    tickets: Counters  # null if each block has one piece of work
    in_turn: Int32  # the blocks take turns, and draw none


class Partials(NamedTuple):
    counters: Counters
    partials: Floats
    partial_sums: Floats
    slot_rows: Int32


class OperandStrides(NamedTuple):
    b: Annotated[Int64, Named("b_stride_{}")]
    h: Annotated[Int64, Named("h_stride_{}")]
    i: Annotated[Int64, Named("i_stride_{}")]


class OperandKeys(NamedTuple):
    step: Annotated[Int32, Named("j_bytes_{}")]


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    checked, problem, selection = chosen
    kernel, tiling = selection.kernel, tiling_of(selection.kernel)
    strategy = best_strategy(problem.bucket(), tiling, planner.device, planner.sms)
    work = divide(problem, tiling.tile, planner.device.places(planner.sms, tiling.resident), strategy)
    batches, _, queries, _ = checked.q.shape
    tile_queries = minimum(work.tile_queries, queries)

    values = _inputs(planner, checked, kernel, (work.pack, tile_queries), work.slots)
    values |= _scratch(planner, kernel, work, work.pack * tile_queries)
    if checked.mask:
        values |= checked.mask.bind(planner, (queries, checked.keys), (work.tile_queries, tiling.tile[1]))
    for name, scales in zip("qkv", checked.scales, strict=True):
        values |= Blocks(scales, 1, -1).bind(planner, name) if scales else named(NO_SCALES, name)
    out = target = checked.out
    if not out.aligned(ALIGNMENT):  # of a packed batch, the rows that belong to no sequence must survive
        packed = "cu_seqlens_q" in checked.sequences
        out = out.narrowed(0, 0, 1) if packed else out
        target = repack.packed_copy(planner, out) if packed else repack.packed_like(planner, out)
    planner.launch(
        kernel,
        work.workers,
        values,
        named(Output(target, *target.strides[:3]), "out"),
        named(Output(checked.lse, *(checked.lse.strides if checked.lse else (0, 0, 0))), "lse"),
        shared_values(checked, problem.window),
        named(Sizes(batches, queries, checked.keys, problem.group)),
        named(Tiles(work.head_tiles, work.pack, ceil_div(2**16, work.pack), work.tile_queries)),
        named(Cuts(work.section, work.whole_tiles, work.splits, work.chunk)),
    )
    if target is not out:
        repack.copy(planner, target, out)
    return Outcome(kernel, work.workers, selection.us, work, selection.sizes)


def shared_values(checked: Checked, window: Window | None) -> Values:
    """Of the options that the backward pass has too."""
    scale, sinks = checked.options.scale, checked.sinks
    values = named(Softmax(1 / math.sqrt(fixed(checked.q.shape[3])) if scale is None else scale)) | _sequences(checked)
    values |= named(Sinks(sinks, FLOATS.index(sinks.dtype), sinks.strides[0]) if sinks else Sinks(None, 0, 0))
    values |= named(window) if window else {}
    values |= named(checked.dropout) if checked.dropout else {}
    for name, kind in checked.formula.operands:
        values |= _operand(checked, name, kind)
    return values


def readable(planner: Planner, view: View) -> View:
    if not view.elements:  # every load is out of bounds, so any aligned address will do
        return planner.scratch(view.name, (1, 1, 1, 8), dense_strides((1, 1, 1, 8)), view.dtype)
    return view if usable(view) else repack.packed_copy(planner, view if view.strides[0] else view.narrowed(0, 0, 1))


def _inputs(planner: Planner, checked: Checked, kernel: Kernel, query_box: tuple[int, int], slots: int) -> Values:
    """Where Q, K and V are. `query_box` is the heads and the queries of a tile."""
    spec = spec_of(kernel)
    v = checked.v if spec.layout["v"] == "row" else checked.v.transposed()
    given = {"q": checked.q, "k": checked.k, "v": v} | ({"k_rest": checked.k_rest} if checked.k_rest else {})
    views = {name: readable(planner, view) for name, view in given.items()}
    if spec.wide_v:
        views["v"] = widen.widened(planner, views["v"]) if v.elements else readable(planner, v._replace(dtype="fp16"))
    if kernel.skeleton == PORTABLE_SKELETON:
        values: Values = {}
        for name, view in views.items():
            values |= named(StridedHeads(view, *view.strides[:3]), name)
        return values

    paged, widths = "page_table" in checked.sequences, {name: kernel.box(name, 4)[0] for name in views}
    run = math.gcd(fixed(checked.k.shape[2]), spec.tile[1]) if paged else kernel.box("k_run", 4)[1]
    values = named(QueryBox(math.prod(query_box))) | named(RunBox(run))
    values |= named(BlockMap(Mapped(views["q"].permuted(0, 2, 1, 3), (widths["q"], *query_box, 1))), "q")
    for name in [*views][1:]:
        values |= named(BlockMap(None if paged else Mapped(views[name])), name)
        values |= named(RunMap(Mapped(views[name], (widths[name], run, 1, 1))), name)
    for name, view in views.items():
        values |= named(MapAxes(view.strides[0] != 0, view.strides[1] != 0), name)
    if spec.head_dim > MAX_HEAD_DIM:
        values |= named(Halves(views["k"], views["v"] if views["v"].strides == views["k"].strides else None, slots))
    return values


def _scratch(planner: Planner, kernel: Kernel, work: Division, rows: int) -> Values:
    spec, slots = spec_of(kernel), work.slots
    tickets = planner.words("tickets", 2 if work.draws_tickets else 0)
    counters = planner.words("counters", 2 * slots * math.prod(spec.warps))
    sums = planner.words("sums", slots * rows * (2 if spec.head_dim > MAX_HEAD_DIM else 1))
    partials = planner.words("partials", slots * rows * spec.head_dim_v)
    return named(Tickets(tickets, work.in_turn)) | named(Partials(counters, partials, sums, rows))


def _sequences(checked: Checked) -> Values:
    table = checked.sequences.get("page_table")
    pages, _, page_size, _ = checked.k.shape
    values = named(Pages(table.strides[0] * table.size // 4, page_size, pages) if table else Pages(0, UNBOUNDED, 0))
    for name in SEQUENCE_ARRAYS:
        view = checked.sequences.get(name)
        array = IndexArray(view, view.strides[-1] * view.size // 4, view.size == 8) if view else IndexArray(None, 0, 0)
        values |= named(array, name)
    return values


def _operand(checked: Checked, name: str, kind: str) -> Values:
    if isinstance(operand := checked.operands[name], HostScalar):
        return named(ScalarOperand(operand), name)
    if kind == "device_scalar":
        return named(OperandData(operand), name)
    own = dict(zip(kind, operand.broadcast(checked.extents(kind)).strides, strict=True))
    *strides, along_keys = (own.get(axis, 0) for axis in "bhij")
    if abs(step := along_keys * operand.size) >= 2**31:
        raise ArgumentError(f"{name} has a stride of {step:,} bytes along j, and the limit is 2^31.")
    return named(OperandData(operand), name) | named(OperandStrides(*strides), name) | named(OperandKeys(step), name)
