"""Plans it as a GEMM with a batch for each group, whose kernel finds each batch's range of K."""

import dataclasses
from typing import Annotated, Any, NamedTuple

from ...core.archs import HOPPER_SKELETON
from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...helpers import repack
from ...integers import ceil_div
from ...planning.arguments import Address, Mapped, Values, named, pointer_to
from ...planning.call import Call
from ...planning.operation import DTypeLike
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import View
from ...product import bind as product
from ...product.choose import ALONG_ROWS, ProductRequest, row_bytes
from ...product.infer import check_16_bits
from ...product.ports import allow_in_place
from ...product.reductions import reduce_nothing
from ...product.schedule import Problem
from ..gemm import choose as gemm_choose
from ..gemm import infer as gemm
from ..grouped_gemm.choose import MAX_ROWS
from ..grouped_gemm.infer import MAX_GROUPS, check_indices
from ..grouped_gemm.route import route

NAME = "grouped_weight_grad"


class Options(NamedTuple):
    epilogue: str | None
    out_dtype: DTypeLike


class Ranges(NamedTuple):
    bounds: Annotated[Address, pointer_to("const int")]


class Checked(NamedTuple):
    product: gemm.Checked  # in which every batch has all the rows
    ends: View


class Chosen(NamedTuple):
    product: product.Product
    ends: View
    problem: Problem
    selection: Selection


def infer(call: Call[Options]) -> Checked:
    x, dy, ends = call.arrays["x"], call.arrays["dy"], check_indices(call.arrays["ends"])
    check_16_bits(x, dy)
    if (len(x.shape), len(dy.shape)) != (2, 2) or x.shape[0] != dy.shape[0]:
        raise ArgumentError(f"x is {list(x.shape)} and dy is {list(dy.shape)}, and they must be [T, K] and [T, N].")
    if len(ends.shape) != 1 or not 1 <= ends.shape[0] <= MAX_GROUPS:
        raise ArgumentError(f"ends has shape {list(ends.shape)}, and must be [E] with E from 1 to {MAX_GROUPS:,}.")
    arrays = {"a": x.transposed().broadcast((*ends.shape, *x.shape[::-1])), "b": dy, "ends": ends}
    as_gemm: Any = dataclasses.replace(call, arrays=arrays)
    as_gemm.options = gemm.Options(*call.options, None, None, None, None, None, None)
    checked = gemm.infer(as_gemm)
    if checked.formula.sums > 1:
        raise ArgumentError("this epilogue takes one sum at a time, as acc.")
    call.result_type, call.labels = as_gemm.result_type, as_gemm.labels
    return Checked(checked, ends)


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    arrays, types = gemm_choose.broadcast(checked.product), checked.product.types
    (groups, m, n), rows = arrays.outputs.shape, arrays.a.shape[-1]
    if rows > MAX_ROWS:
        raise ArgumentError(f"the rows must number at most {MAX_ROWS:,}.")
    allow_in_place(planner, arrays.formula, arrays.operands, arrays.outputs)
    selector = planner.selector(ProductRequest(NAME, types, ALONG_ROWS, None))
    if not arrays.outputs.elements:
        reduce_nothing(planner, arrays.formula, arrays.outputs)
        return None
    pitches = row_bytes(arrays.a), row_bytes(arrays.b[0]), n * types.out_bytes
    problem = Problem.of(m, n, ceil_div(rows, groups), groups, types.out_bytes, pitches)
    return Chosen(arrays, checked.ends, problem, selector.select(problem.bucket(), problem[:4]))


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    arrays, ends, problem, selection = chosen
    bounds = planner.scratch("bounds", (problem.batch + 1,), (1,), "int32")
    route(planner, ends, arrays.a.shape[-1], problem.batch, None, (), bounds)
    own = named(Ranges(bounds))
    for prefix, view in (("a", arrays.a), ("b", arrays.b[0])):
        own |= _rows(planner, selection.kernel, prefix, view.at(0).transposed())
    return product.launch(planner, arrays, problem, selection, None, own)


def _rows(planner: Planner, kernel: Kernel, prefix: str, view: View) -> Values:
    """On Hopper it has the two axes along K that `ranged_mainloop.cuh` describes."""
    if not view.elements:
        view = planner.scratch(prefix, (1, 1), (0, 0), view.dtype)
    view = view if view.addressable() else repack.packed_copy(planner, view)
    if kernel.skeleton != HOPPER_SKELETON:
        return named(product.StridedMatrix.of(view.unsqueezed(0)), prefix)
    twice = view.reshaped((view.shape[0], *view.shape), (view.strides[0], *view.strides))
    return named(product.MappedMatrix(Mapped(twice), None, 1), prefix)
