"""fp8 activations by a weight of 4-bit codes. `nibbles.cuh` says why a helper must first copy and sum the rows."""

from typing import Annotated, NamedTuple

from ..core.errors import ArgumentError
from ..helpers import repack
from ..helpers.reorder import Owners, Rows
from ..integers import maximum, round_up
from ..planning.arguments import Address, Floats, Indices, Int32, Values, named, pointer_to
from ..planning.planner import Planner
from ..planning.views import View
from ..quantized.layout import STAGE
from .scales import NO_SCALES, Blocks
from .weights import Quantized

_PART = 32  # the columns that are interleaved together
_OVERHANG = 512  # the most rows that a strip has

Sums = Annotated[Address, pointer_to("TwoTerms")]


class Columns(NamedTuple):
    """This group and the next are the helper's, as `sum_groups.cuh` describes them."""

    orders: Indices
    depth: Int32
    padded: Int32
    group_parts: Int32
    e5m2: Int32


class Targets(NamedTuple):
    target: Annotated[Address, pointer_to("uint4")]
    sums: Sums
    sorted_scales: Floats
    pitch: Int32


class RowSums(NamedTuple):
    row_sums: Sums
    sum_pitch: Int32
    sum_batch_rows: Int32
    half_factors: Int32


class Prepared(NamedTuple):
    rows: View  # whose K is rounded up to whole parts
    scales: Blocks | None
    values: Values  # of the product


def prepare(
    planner: Planner,
    x: View,
    weight: Quantized,
    owners: Owners,
    batch_rows: int,
    scales: Blocks | None,
    routing: tuple[View | None, int, int] = (None, 1, 1),
) -> Prepared:
    """`owners.rows` rows of `x [rows, K]`. If they are routed, their scales are sorted with them."""
    (sources, picks, repeats), depth, count = routing, x.shape[-1], owners.rows
    if count >= 2**31 - _OVERHANG:
        raise ArgumentError(
            f"{x.name} has {count:,} rows in all its batches, and beside 4-bit codes the limit is 2^31."
        )
    x = x if x.strides[-1] == 1 or depth <= 1 else repack.packed_copy(planner, x)
    padded, pitch = maximum(round_up(depth, STAGE), STAGE), round_up(count, 32) + _OVERHANG
    rows = planner.scratch(x.name, (count, padded), (padded, 1), x.dtype).narrowed(-1, 0, round_up(depth, _PART))
    sums = planner.words("sums", padded // weight.block * pitch)
    by_row = planner.scratch("scales", (count, 1), (1, 0), "fp32") if scales and sources else None
    planner.launch(
        planner.helper("sum_groups"),
        planner.looping_blocks(count),
        named(Rows(sources, x, x.strides[0], picks, repeats)) | named(owners),
        named(Columns(weight.order, depth, padded, weight.block // _PART, x.dtype == "e5m2")),
        scales.bind(planner, "a") if scales and by_row else named(NO_SCALES, "a"),
        named(Targets(rows, sums, by_row, pitch)),
    )
    values = named(RowSums(sums, pitch, batch_rows, weight.factors.dtype == "fp16"))
    return Prepared(rows, Blocks(by_row, 1, -1) if by_row else scales, values)
