"""Plans a mixture-of-experts layer: one routing, two products, and the weighted sum."""

from collections.abc import Sequence

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import ALL_DTYPES, FLOATS
from ..planning.launch import Launch, Value
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.views import View
from . import grouped, repack
from .grouped import REPACK_ADVICE as REPACK_ADVICE
from .grouped import Product
from .moe_gemm import picks_of

ARRAYS = ("x", "w_in", "w_out", "experts", "weights")
OUTPUTS = ("out",)
DTYPES = ALL_DTYPES

_RUN = 4  # the columns that a thread of the last kernel sums


def plan(
    planner: Planner, names: Sequence[str], name: None, activation: object, precision: object, *packings: object
) -> tuple[Report, Sequence[View]]:
    x, w_in, w_out, experts, weights = grouped.arrays(planner, ARRAYS, "experts")
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, d].")
    if not {x.dtype, weights.dtype} <= {*FLOATS}:
        raise ArgumentTypeError(f"x is {x.dtype} and weights is {weights.dtype}; each must be fp16, bf16 or fp32.")
    if weights.shape != experts.shape:
        raise ArgumentError(f"weights has shape {list(weights.shape)}, and experts has {list(experts.shape)}.")
    picks, operands = picks_of(x, experts), dict(zip(names, planner.inputs[len(ARRAYS) :], strict=True))
    rows = x.shape[0] * picks
    of_w_out = {key: operands.pop(key) for key in names if key.startswith("w_out.")}
    first = Product.of(
        planner, "moe_gemm", None, rows, x, w_in, (activation, x.dtype, precision, packings[0]), operands
    )
    given = getattr(packings[1], "shape", w_out.shape)
    if given[:2] != (wanted := (first.w.shape[0], first.columns)) or len(given) != 3:
        raise ArgumentError(f"w_out has shape {list(given)}, and must be [{wanted[0]}, {wanted[1]}, d].")
    hidden = repack.aligned_rows(planner, "the hidden rows", (rows, first.columns), x.dtype)
    second = Product.of(
        planner, "moe_gemm", None, rows, hidden, w_out, (None, x.dtype, precision, packings[1]), of_w_out
    )
    for key, kind in first.formula.operands:
        if kind in ("row", "element"):
            raise ArgumentError(
                f"the activation cannot index {key} by m, because the hidden rows are in no fixed order."
            )
        if isinstance(operand := operands[key], View) and kind != "device_scalar":
            operands[key] = first.spread(key, operand, hidden.shape)
    shape = (x.shape[0], second.columns)
    out = planner.output(shape, x.dtype).broadcast(shape)
    if not out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()
    if out.elements >= 2**32:
        raise ArgumentError("the output has 2^32 elements or more. Split the tokens.")

    results, sms = repack.aligned_rows(planner, "the results", (rows, second.columns), x.dtype), planner.sms
    if rows:
        order, tables = grouped.route(planner, experts, 1, [first, second])
        if hidden.elements:
            first.launch(planner, tables[0], x, hidden, operands, {"sources": order, "picks": picks})
        sms = second.launch(planner, tables[1], hidden, results, {}, {"targets": order}).sms
    _combine(planner, results, weights, out, picks)
    return planner.report(first.kernel, "grouped", sms, first.time + second.time), ()


def _combine(planner: Planner, results: View, weights: View, out: View, picks: int) -> None:
    tokens, columns = out.shape
    aligned = columns % _RUN == 0 and out.aligned(_RUN * out.size)
    values: dict[str, Value] = {"out_aligned": int(aligned), "tokens": tokens, "picks": picks, "columns": columns}
    for key, view in (("results", results), ("weights", weights), ("out", out)):
        values |= {key: view, f"{key}_type": FLOATS.index(view.dtype), f"{key}_row_stride": view.strides[0]}
        values[f"{key}_column_stride"] = view.strides[-1]
    kernel = planner.offer(AnyKernel("combine", planner.device.arch))[0]
    threads = tokens * -(-columns // _RUN)
    planner.launches.append(Launch(kernel, repack.blocks_for(planner, -(-threads // kernel.launch.block)), values))
