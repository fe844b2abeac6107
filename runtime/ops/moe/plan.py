"""Plans a mixture-of-experts layer."""

import dataclasses
from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import FLOATS
from ...epilogue import MAIN
from ...helpers import repack
from ...integers import ceil_div
from ...planning.arguments import Int32, Int64, Named, OutputBytes, named
from ...planning.call import Call
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import View, dense_strides
from ...product.outputs import Outputs
from ...quantized.layout import Layout
from ...tracing import opaque
from ..grouped_gemm.bind import Routing, launch
from ..grouped_gemm.choose import choose_product
from ..grouped_gemm.infer import Options as ProductOptions
from ..grouped_gemm.infer import Product, check_indices, check_operands, infer_product
from ..grouped_gemm.route import route
from ..moe_gemm import picks_of

_RUN = 4  # the columns that a thread of the last kernel sums


class Options(NamedTuple):
    activation: str | None
    precision: str | None
    in_packing: Layout | None  # of a quantized w_in
    out_packing: Layout | None


class Checked(NamedTuple):
    x: View
    experts: View
    weights: View
    out: View
    picks: int  # the experts of a token
    first: Product
    second: Product


class Matrix(NamedTuple):
    """The results, their weights, or the output, as the last kernel takes them."""

    data: Annotated[OutputBytes, Named("{}")]
    type: Int32  # an index into `FLOATS`
    row_stride: Int64
    column_stride: Int64


class Combining(NamedTuple):
    out_aligned: Int32
    tokens: Int32
    picks: Int32
    columns: Int32


def infer(call: Call[Options]) -> Checked:
    options, x, weights = call.options, call.arrays["x"], call.arrays["weights"]
    experts = check_indices(call.arrays["experts"])
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, d].")
    if not {x.dtype, weights.dtype} <= {*FLOATS}:
        raise ArgumentTypeError(f"x is {x.dtype} and weights is {weights.dtype}; each must be fp16, bf16 or fp32.")
    if weights.shape != experts.shape:
        raise ArgumentError(f"weights has shape {list(weights.shape)}, and experts has {list(experts.shape)}.")
    picks = picks_of(x, experts)
    rows = (x.shape[0] * picks,)
    first_options = ProductOptions(options.activation, x.dtype, options.precision, options.in_packing)
    first = infer_product(call, first_options, x, "w_in", rows, routed=True)
    given, wanted = (options.out_packing or call.arrays["w_out"]).shape, (first.w.shape[0], first.shape[1])
    if len(given) != 3 or given[:2] != wanted:
        raise ArgumentError(f"w_out has shape {list(given)}, and must be [{wanted[0]}, {wanted[1]}, d].")
    hidden = View.scratch("the hidden rows", first.shape, dense_strides(first.shape), x.dtype)
    second_options = ProductOptions(None, x.dtype, options.precision, options.out_packing)
    second = infer_product(dataclasses.replace(call, operands={}), second_options, hidden, "w_out", rows, routed=True)
    for name, kind in first.formula.operands:
        if kind in ("row", "element"):
            raise ArgumentError(
                f"the activation cannot index {name} by m, because the hidden rows are in no fixed order."
            )
    if first.formula.named_outputs or first.formula.knows_its_rows:
        raise ArgumentError(
            "the activation can have no named outputs and cannot use m, because the hidden rows are in no fixed order."
            " Use moe_gemm for that product."
        )
    if any(first.shape[-1] % period for _, period in first.formula.rotations):
        raise ArgumentError(f"the {first.shape[-1]} hidden columns are not whole periods of the activation's rotation.")
    check_operands(first)
    return Checked(x, experts, weights, call.output((x.shape[0], second.shape[1]), x.dtype), picks, first, second)


def choose(planner: Planner, checked: Checked) -> tuple[Checked, Selection, Selection] | None:
    selections = choose_product(planner, checked.first), choose_product(planner, checked.second)
    if checked.out.elements >= 2**32:
        raise ArgumentError("the output has 2^32 elements or more. Split the tokens.")
    return (checked, *selections) if checked.out.elements else None


def bind(planner: Planner, chosen: tuple[Checked, Selection, Selection]) -> Outcome:
    (x, experts, weights, out, picks, first, second), into, out_of = chosen
    hidden = planner.allocate(repack.aligned_rows("the hidden rows", first.shape, x.dtype))
    results, blocks = planner.allocate(repack.aligned_rows("the results", second.shape, x.dtype)), planner.sms
    if first.rows:
        order, tables = route(planner, experts, first.rows, first.w.shape[0], 1, [into.kernel, out_of.kernel])
        if hidden.elements:
            launch(planner, first, into.kernel, tables[0], x, _lone(hidden), Routing(order, picks, 1, None))
        blocks = launch(planner, second, out_of.kernel, tables[1], hidden, _lone(results), Routing(None, 1, 1, order))
    _combine(planner, results, weights, out.broadcast(out.shape), picks)
    return Outcome(into.kernel, blocks, _total(into.us, out_of.us), "grouped", out_of.sizes)


def _lone(out: View) -> Outputs:
    return Outputs(out.shape, 0, {MAIN: out})


@opaque
def _total(*times: float) -> float:
    return sum(times)


def _combine(planner: Planner, results: View, weights: View, out: View, picks: int) -> None:
    (tokens, columns), kernel = out.shape, planner.helper("combine")
    matrices = {"results": results, "weights": weights, "out": out}
    planner.launch(
        kernel,
        planner.looping_blocks(ceil_div(tokens * ceil_div(columns, _RUN), kernel.launch.block)),
        *(named(Matrix(x, FLOATS.index(x.dtype), x.strides[0], x.strides[-1]), name) for name, x in matrices.items()),
        named(Combining(columns % _RUN == 0 and out.aligned(_RUN * out.size), tokens, picks, columns)),
    )
