"""Plans it as a GEMM with a row for each filter and a column for each of its elements, along the output's pixels."""

import math
from typing import NamedTuple

from ...core.errors import ArgumentError
from ...epilogue import EPILOGUE, MAIN
from ...helpers import repack
from ...integers import gcd, round_up
from ...planning.arguments import Mapped, named
from ...planning.call import Call
from ...planning.operation import DTypeLike
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import View, dense_strides, merged_stride
from ...product import bind as product
from ...product.choose import ALONG_ROWS, ProductRequest
from ...product.infer import asked_schedule, check_16_bits, infer_types, read_epilogue
from ...product.outputs import Outputs
from ...product.ports import by_groups
from ...product.schedule import Choice, Problem
from ...product.spec import Types
from ..conv2d.bind import Loading, filled, image_values
from ..conv2d.choose import STAGE_BYTES, Gemm, Loader, check_limits, distinct_share, loadable, only_gathers, walk_of
from ..conv2d.infer import LAYOUTS, Axis, axes_of, filter_of, image_of

RUN = 8  # channels, which a thread copies at once


class Options(NamedTuple):
    """But for the first, they are as `conv2d` has them."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | None
    dilation: tuple[int, ...]
    groups: int
    layout: str
    out_dtype: DTypeLike
    schedule: str | None
    splits: int | None


class Checked(NamedTuple):
    x: View
    dy: View
    out: View
    axes: tuple[Axis, ...]
    groups: int
    types: Types
    asked: Choice | None


class Chosen(NamedTuple):
    checked: Checked
    gemm: Gemm
    selection: Selection


def infer(call: Call[Options]) -> Checked:
    options, groups, order = call.options, call.options.groups, LAYOUTS[call.options.layout]
    (x, shown), (dy, _) = (image_of(call.arrays[name], options.layout) for name in ("x", "dy"))
    check_16_bits(x, dy)
    axes = axes_of(x.shape[1:-1], options.size, options)
    if dy.shape != (shape := (x.shape[0], *(axis.out for axis in axes), dy.shape[-1])):
        wanted = [shape[axis] for axis in shown]
        raise ArgumentError(f"dy has shape {list(call.arrays['dy'].shape)}, and this convolution gives {wanted}.")
    if x.shape[-1] % groups or dy.shape[-1] % groups:
        raise ArgumentError(
            f"x has {x.shape[-1]} channels and dy has {dy.shape[-1]}, which do not make {groups} groups."
        )
    types = infer_types(call, dy, x, read_epilogue(call, EPILOGUE, None), None, options.out_dtype)
    sizes, in_memory = (dy.shape[-1], *options.size, x.shape[-1] // groups), [*map(order.index, sorted(order))]
    out = filter_of(call.output(tuple(sizes[axis] for axis in order), types.out, MAIN, in_memory), options.layout)
    return Checked(x, dy, out, axes, groups, types, asked_schedule(options.schedule, options.splits))


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    x, dy, out, axes, groups, types, asked = checked
    check_limits(x, out, axes)
    selector = planner.selector(ProductRequest(f"conv{len(axes)}d_filter_grad", types, ALONG_ROWS, asked))
    if not out.elements:
        return None
    image = loadable(x.broadcast(x.shape), groups, channels := round_up(out.shape[-1], RUN))
    walk = None if channels * x.size % STAGE_BYTES or only_gathers(image) else walk_of(axes)
    n = math.prod(axis.taps for axis in axes) * channels
    pitches = gcd(*dy.strides[:-1]) * dy.size, gcd(*image.strides[:-1]) * x.size, n * types.out_bytes
    problem = Problem.of(out.shape[0] // groups, n, math.prod(dy.shape[:-1]), groups, types.out_bytes, pitches)
    problem = problem._replace(b_share=distinct_share(axes))
    gemm = Gemm(image, Loader.IM2COL if walk else Loader.GATHER, walk, problem)
    return Chosen(checked, gemm, selector.select(problem.bucket(), problem[:4]))


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    (x, dy, out, axes, groups, types, asked), gemm, selection = chosen
    x, out = filled(planner, x.broadcast(x.shape), gemm.image, groups), out.broadcast(out.shape)
    own = image_values(axes, x, groups) | named(Loading(int(Loader.IM2COL if gemm.walk else Loader.GATHER)))
    own |= named(product.MappedMatrix(Mapped(x, walk=gemm.walk) if gemm.walk else None, None, 0), "b")
    own |= named(product.StridedMatrix.of(x), "b")

    padded, target = (*out.shape[:-1], x.shape[-1] // groups), out
    if padded != out.shape or merged_stride(out.shape[1:], out.strides[1:]) != 1:
        target = planner.scratch(out.name, padded, dense_strides(padded), out.dtype)
    shape = (groups, gemm.problem.m, gemm.problem.n)
    rows = target.reshaped(shape, (shape[1] * target.strides[0], target.strides[0], 1)).broadcast(shape)
    a = by_groups(repack.as_rows(planner, dy.broadcast(dy.shape)), groups).transposed()
    arrays = product.Product(a, (x,), Outputs(shape, 1, {MAIN: rows}), types.formula, {})
    outcome = product.launch(planner, arrays, gemm.problem, selection, asked, own)
    if target is not out:
        repack.copy(planner, target.narrowed(-1, 0, out.shape[-1]), out)
    return outcome
