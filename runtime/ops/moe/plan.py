"""Plans a mixture-of-experts layer."""

from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError
from ...dtypes import FLOATS
from ...epilogue import MAIN
from ...helpers import repack
from ...integers import ceil_div
from ...planning.arguments import Int32, Int64, Named, OutputBytes, named
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import View
from ...product.outputs import Outputs
from ...product.scales import Blocks
from ...tracing import opaque
from ..grouped_gemm.bind import Routing, launch
from ..grouped_gemm.choose import choose_product
from ..grouped_gemm.infer import Product
from ..grouped_gemm.route import route
from ..to_scaled.plan import launch_to_scaled
from .infer import BLOCK, HIDDEN_SCALE, ROUTING_WEIGHT, Checked, scaled_rows

_RUN = 4  # the columns that a thread of the last kernel sums


class Matrix(NamedTuple):
    """The results, their weights, or the output, as the last kernel takes them."""

    data: Annotated[OutputBytes, Named("{}")]
    type: Int32  # an index into `FLOATS`
    row_stride: Int64
    column_stride: Int64

    @staticmethod
    def of(view: View | None) -> "Matrix":
        return (
            Matrix(view, FLOATS.index(view.dtype), view.strides[0], view.strides[-1]) if view else Matrix(None, 0, 0, 0)
        )


class Combining(NamedTuple):
    out_aligned: Int32
    tokens: Int32
    picks: Int32
    columns: Int32


def choose(planner: Planner, checked: Checked) -> tuple[Checked, Selection, Selection] | None:
    selections = choose_product(planner, checked.first), choose_product(planner, checked.second)
    if checked.out.elements >= 2**32:
        raise ArgumentError("the output has 2^32 elements or more. Split the tokens.")
    return (checked, *selections) if checked.out.elements else None


def bind(planner: Planner, chosen: tuple[Checked, Selection, Selection]) -> Outcome:
    (x, experts, weights, out, picks, first, second, weighs_input), into, out_of = chosen
    hidden = {MAIN: planner.allocate(repack.aligned_rows("the hidden rows", first.shape, first.types.out))}
    if second.scales[0]:
        hidden[HIDDEN_SCALE], second = _given_scales(planner, second, first.shape)
    results, blocks = planner.allocate(repack.aligned_rows("the results", second.shape, out.dtype)), planner.sms
    if first.rows:
        if x.dtype != (narrow := first.types.format.a.dtype):
            values, (scales, first) = (
                planner.allocate(repack.aligned_rows("x", x.shape, narrow)),
                _given_scales(planner, first, x.shape),
            )
            launch_to_scaled(planner, x, values, scales, BLOCK)
            x = values
        order, tables = route(planner, experts, first.rows, first.w.shape[0], 1, [into.kernel, out_of.kernel])
        # The hidden rows are in the experts' order, unless they must be in that of their weights.
        places = order if weighs_input else None
        if weighs_input:
            column = repack.as_rows(planner, weights.unsqueezed(-1))
            first = first._replace(operands=first.operands | {ROUTING_WEIGHT: column.transposed().at(0)})
        if hidden[MAIN].elements:
            outputs = Outputs(first.shape, 0, hidden)
            launch(planner, first, into.kernel, tables[0], x, outputs, Routing(order, picks, 1, places))
        outputs = Outputs(second.shape, 0, {MAIN: results})
        blocks = launch(planner, second, out_of.kernel, tables[1], hidden[MAIN], outputs, Routing(places, 1, 1, order))
    _combine(planner, results, None if weighs_input else weights, out.broadcast(out.shape), picks)
    return Outcome(into.kernel, blocks, _total(into.us, out_of.us), "grouped", out_of.sizes)


def _given_scales(planner: Planner, product: Product, shape: tuple[int, ...]) -> tuple[View, Product]:
    """Scratch for the scales of its A, which has this shape, and the product that reads them."""
    scales = planner.allocate(scaled_rows("a", shape, "e4m3")["a.scales"])
    return scales, product._replace(scales=(Blocks(scales, *BLOCK), product.scales[1]))


@opaque
def _total(*times: float) -> float:
    return sum(times)


def _combine(planner: Planner, results: View, weights: View | None, out: View, picks: int) -> None:
    (tokens, columns), kernel = out.shape, planner.helper("combine")
    matrices = {"results": results, "weights": weights, "out": out}
    planner.launch(
        kernel,
        planner.looping_blocks(ceil_div(tokens * ceil_div(columns, _RUN), kernel.launch.block)),
        *(named(Matrix.of(x), name) for name, x in matrices.items()),
        named(Combining(columns % _RUN == 0 and out.aligned(_RUN * out.size), tokens, picks, columns)),
    )
