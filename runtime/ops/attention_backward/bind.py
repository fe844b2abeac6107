"""The launches of attention's backward pass: the helper `query_totals`, and then one kernel for every gradient."""

import math
from typing import Annotated, NamedTuple

from ...core.archs import HOPPER_SKELETON
from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...dtypes import FLOATS
from ...helpers import repack
from ...integers import ceil_div, maximum, minimum
from ...planning.arguments import (
    Address,
    Bytes,
    Floats,
    Int32,
    Int64,
    Mapped,
    Named,
    OutputIndices,
    Values,
    named,
    pointer_to,
)
from ...planning.planner import Outcome, Planner
from ...planning.views import ALIGNMENT, View, dense_strides
from ..attention import bind as forward
from ..attention.spec import spec_of
from .chains import chains_for, some_query_may_see_nothing
from .choose import Chosen, own_spec
from .infer import Checked

OF_Q, OF_K, OF_V = 1, 2, 4  # the roles of `work.cuh`
SHARES = 3
CELL = 64  # of a mask's lists
_QUERIES_PER_BLOCK = 32  # of the helper


class Sizes(NamedTuple):
    batches: Int32
    heads: Int32
    group: Int32
    queries: Int32
    keys: Int32


class Share(NamedTuple):
    """Its prefix is its number."""

    role: Annotated[Int32, Named("role{}")]
    tiles: Annotated[Int32, Named("tiles{}")]
    tile_count: Annotated[Int32, Named("count{}")]


class Rows(NamedTuple):
    """This group and the next four are the helper's, as `query_totals.cuh` describes them."""

    data: Annotated[Bytes, Named("{}")]
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Queries(NamedTuple):
    batches: Int32
    heads: Int32
    queries: Int32
    columns: Int32
    type: Int32
    totals: Annotated[Address, pointer_to("float2")]


class SinkGradients(NamedTuple):
    dsinks: Floats
    dsink_stride: Int64
    sequences: Int32


class ClearedWords(NamedTuple):
    words: OutputIndices
    word_count: Int32


class ClearedColumns(NamedTuple):
    dq_columns: Int32


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    (checked, problem, selection), call = chosen, chosen.checked.forward
    kernel, (batches, heads, queries, _) = selection.kernel, call.q.shape
    inputs = {"q": call.q, "k": call.k, "v": call.v, "dout": checked.dout}
    inputs = {name: forward.readable(planner, x.broadcast(x.shape)) for name, x in inputs.items()}
    values = _inputs(kernel, inputs)
    if call.mask:
        rows, block = spec_of(kernel).tile if own_spec(kernel).chained else (CELL, CELL)
        values |= call.mask.bind(planner, (queries, call.keys), (block, rows))

    copies, targets = [], {}
    for name in "qkv":
        view = checked.gradients.get(name)
        view = target = view and view.broadcast(view.shape)
        if view and view.elements and not view.aligned(ALIGNMENT):
            view = view if view.strides[0] else view.narrowed(0, 0, 1)
            copies.append((target := repack.packed_like(planner, view), view))
        targets[name] = target
        values |= named(_output(target), f"d{name}")
    for name in own_spec(kernel).gradients:
        values |= named(_output(checked.of_operands.get(name)), f"gradient_{name}")

    shares = _shares(checked, kernel)
    if (tiles := sum(x.tile_count for x in shares)) >= 2**30:
        raise ArgumentError("q and k have too many tiles; the limit is 2^30.")
    chained, words, dq = own_spec(kernel).chained, None, None
    if chained:
        values |= named(chains := chains_for(planner, kernel, call, problem, shares[0].tiles))
        words, dq = chains.words, targets["q"] if some_query_may_see_nothing(call, problem) else None
    totals = _totals(planner, checked, inputs["dout"], words, dq)
    values |= named(forward.Output(totals, *(x // 2 for x in totals.strides[:3])), "totals")
    blocks = tiles if planner.sms == planner.device.sms and not chained else minimum(tiles, planner.sms)
    if tiles:
        planner.launch(
            kernel,
            blocks,
            values,
            forward.shared_values(call, problem.window),
            named(Sizes(batches, heads, problem.group, queries, call.keys)),
            *(named(share, str(index)) for index, share in enumerate(shares)),
        )
    for staged, view in copies:
        repack.copy(planner, staged, view)
    return Outcome(kernel, blocks, selection.us, sizes=selection.sizes)


def _output(view: View | None) -> forward.Output:
    return forward.Output(view, *view.strides[:3]) if view else forward.Output(None, 0, 0, 0)


def _inputs(kernel: Kernel, views: dict[str, View]) -> Values:
    values: Values = {}
    for name, view in views.items():
        if kernel.skeleton == HOPPER_SKELETON:
            values |= named(forward.BlockMap(Mapped(view)), name)
            values |= named(forward.MapAxes(view.strides[0] != 0, view.strides[1] != 0), name)
        else:
            values |= named(forward.StridedHeads(view, *view.strides[:3]), name)
    return values


def _shares(checked: Checked, kernel: Kernel) -> list[Share]:
    """The tiles of keys take longer, so they go first."""
    call, rows, wanted = checked.forward, spec_of(kernel).tile[0], checked.gradients.keys()

    def share(role: int, x: View, starts: str) -> Share:
        (batches, heads, length, _), packed = x.shape, starts in call.sequences
        tiles = length // rows + batches + 2 if packed else ceil_div(length, rows)
        return Share(role, tiles, tiles * heads * (1 if packed else batches))

    if own_spec(kernel).chained:
        return [share(OF_K | OF_V, call.k, "cu_seqlens_k"), *[Share(0, 0, 0)] * (SHARES - 1)]
    roles = [OF_K] * ("k" in wanted) + [OF_V] * ("v" in wanted)
    roles = [OF_K | OF_V] if roles and own_spec(kernel).together else roles
    shares = [share(role, call.k, "cu_seqlens_k") for role in roles]
    shares += [share(OF_Q, call.q, "cu_seqlens_q")] if "q" in wanted or checked.of_operands else []
    return [*shares, *[Share(0, 0, 0)] * SHARES][:SHARES]


def _totals(planner: Planner, checked: Checked, dout: View, words: View | None, dq: View | None) -> View:
    """`[batch, head, query, 2]`. This also finds the gradient of any sinks, and clears the last two."""
    call, starts = checked.forward, checked.forward.sequences.get("cu_seqlens_q")
    shape = (1 if starts else call.q.shape[0], *call.q.shape[1:3], 2)
    totals, kernel = planner.scratch("totals", shape, dense_strides(shape), "fp32"), planner.helper("query_totals")
    arrays = {"out": forward.readable(planner, call.out.broadcast(call.out.shape)), "dout": dout}
    values = named(Queries(shape[0], shape[1], shape[2], call.v.shape[3], FLOATS.index(call.q.dtype), totals))
    for name, x in (arrays | {"lse": call.lse, "dlse": checked.dlse, "dq": dq}).items():
        values |= named(Rows(x, *x.strides[:3]) if x else Rows(None, 0, 0, 0), name)
    values |= forward.shared_values(call, None)
    values |= named(ClearedWords(words, words.elements if words else 0)) | named(
        ClearedColumns(dq.shape[3] if dq else 0)
    )
    if (count := math.prod(shape[:3])) or words:
        blocks = planner.looping_blocks(maximum(ceil_div(count, _QUERIES_PER_BLOCK), 1))
        planner.launch(kernel, blocks, values, named(SinkGradients(None, 0, 0)))
    if (dsinks := checked.gradients.get("sinks")) and dsinks.elements:
        sinks = SinkGradients(dsinks, dsinks.strides[0], call.q.shape[0])
        planner.launch(kernel, planner.looping_blocks(shape[1]), values, named(sinks))
    return totals.broadcast(shape)
