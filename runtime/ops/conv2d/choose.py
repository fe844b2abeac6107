"""Decides how a convolution's image is loaded, and chooses its kernel."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.driver import Device
from ...core.errors import ArgumentError, no_kernel
from ...core.manifest import Kernel
from ...core.tensormap import Im2col
from ...helpers import pad_channels, repack
from ...integers import gcd
from ...planning.planner import Planner
from ...planning.select import Estimate, Selection
from ...planning.views import ALIGNMENT, View, dense_strides, merged_stride
from ...product.bind import MAX_EXTENT
from ...product.choose import ProductRequest, Usable, b_parts, row_bytes
from ...product.invariance import uncut
from ...product.reductions import reduce_nothing
from ...product.schedule import Problem
from ...tracing import opaque
from ..pack_filter import Packing
from .infer import MAX_REACH, Axis, Checked
from .patch import Images, Patch, estimate_us, patch_tiling
from .turned import TURNED

STAGE_BYTES = 128  # of one pixel
POINTWISE = "1x1 filters at stride 1, with no padding, in one group"
WIDE = 32  # channels, from which the transposing copy is the quicker one


class Loader(enum.IntEnum):
    """As `conv_mainloop.cuh` numbers them."""

    TILED = 0  # the image is a plain matrix
    IM2COL = 1
    GATHER = 2


@dataclass(frozen=True)
class ConvRequest(ProductRequest):
    depthwise: bool
    patch: Patch | None
    pointwise: Usable | None  # if the convolution is a plain product
    turned: bool = False  # a turned kernel could serve it

    def config(self) -> dict[str, object]:
        name = f"{'depthwise' if self.depthwise else 'conv'}_{self.types.format.a.dtype}"
        return super().config() | {"name": name, "depthwise": "true" if self.depthwise else None}

    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        """The kernels that were made for the call's geometry, or else a depthwise one, or else the products."""
        alike = self.with_types(kernels, name)
        if made := [x for x in alike if is_turned(x) and self.turned and (self.pointwise or not is_pointwise(x))]:
            return self.with_schedule([x for x in made if is_pointwise(x)] or made)
        if not (alike := [kernel for kernel in alike if not is_turned(kernel)]):
            raise ArgumentError(f"kernel '{name}' serves only {TURNED}.") if name else no_kernel(self.config())
        patches = {kernel: tiling.patch for kernel in alike if (tiling := patch_tiling(kernel))}
        if made := [kernel for kernel, patch in patches.items() if patch == self.patch]:
            return made[:1] if self.invariant else made
        if self.pointwise and (made := [kernel for kernel in alike if is_pointwise(kernel)]):
            return self.with_schedule(made)
        kernels = [kernel for kernel in alike if kernel not in patches and not is_pointwise(kernel)]
        if name and not kernels:
            raise ArgumentError(f"kernel '{name}' serves only {patches.get(alike[0], POINTWISE)}.")
        if self.depthwise and (direct := [kernel for kernel in kernels if is_depthwise(kernel)]):
            return direct[:1]
        # To a product, each channel of a depthwise convolution is a group, with no neighbours.
        needs_direct = self.depthwise and self.types.formula.span > 1
        if products := [kernel for kernel in kernels if not (needs_direct or is_depthwise(kernel))]:
            return self.with_schedule(products)
        reason = f"kernel '{name}' is depthwise, and needs as many groups as there are channels and filters, 2 or more."
        raise ArgumentError(reason) if name and not needs_direct else no_kernel(self.config())

    def estimate(self, kernel: Kernel, problem: Any, device: Device, sms: int) -> Estimate:
        if tiling := patch_tiling(kernel):
            return Estimate(estimate_us(kernel, tiling, problem, device, sms))
        if self.pointwise and is_pointwise(kernel) and not is_turned(kernel):
            return self.pointwise.estimate(kernel, problem, device, sms, self.asked)
        return super().estimate(kernel, problem, device, sms)

    def brackets(self, problem: Problem | Images) -> Iterable[tuple[Problem, Problem]]:
        return () if isinstance(problem, Images) else super().brackets(problem)

    def follows_tuning(self, kernel: Kernel) -> bool:
        return bool(patch_tiling(kernel)) or (not is_depthwise(kernel) and super().follows_tuning(kernel))


class Gemm(NamedTuple):
    """A convolution as a product."""

    image: View  # the caller's, or scratch that is yet to be allocated and filled
    loader: Loader | None  # None for a pointwise kernel
    walk: Im2col | None
    problem: Problem


class Chosen(NamedTuple):
    checked: Checked  # its views are broadcast
    selection: Selection
    gemm: Gemm | None  # None for a direct kernel


def is_depthwise(kernel: Kernel) -> bool:
    return kernel.spec.get("depthwise") is True


def is_pointwise(kernel: Kernel) -> bool:
    return kernel.spec.get("pointwise") is True


def is_turned(kernel: Kernel) -> bool:
    return kernel.spec.get("turned") is True


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    checked = _broadcast(dataclasses.replace(checked, asked=uncut(checked.asked)) if planner.invariant else checked)
    x, w, out = checked.x, checked.w, checked.outputs
    depthwise = len(checked.axes) == 2 and bool(1 < checked.groups == x.shape[3] == w.shape[0] == out.shape[3])
    matrices = _matrices(checked)
    turned = bool(checked.turned and walk_of(checked.axes) and not only_gathers(loadable(x, 1, x.shape[-1])))
    kinds = depthwise, Patch.of(checked), matrices and Usable.of(*matrices), turned
    selector = planner.selector(
        ConvRequest(checked.op, checked.types, (), checked.asked, *kinds, invariant=planner.invariant)
    )
    if not out.elements:
        reduce_nothing(planner, checked.formula, out)
        return None
    if is_depthwise(selector.kernels[0]):
        return Chosen(checked, Selection(selector.kernels[0], 0.0), None)
    if patch_tiling(selector.kernels[0]):
        return Chosen(checked, selector.select(Images(*out.shape), out.shape), None)
    if matrices and is_pointwise(selector.kernels[0]):
        (a, (b, *_)), n = matrices, out.shape[-1]
        pitches = row_bytes(a), row_bytes(b), _out_pitch(checked)
        gemm = Gemm(x, None, None, Problem.of(a.shape[0], n, a.shape[1], 1, checked.types.out_bytes, pitches))
    else:
        image, loader, walk = _loading(checked)
        if is_turned(selector.kernels[0]):
            loader, walk = Loader.IM2COL, walk_of(checked.axes)
        gemm = Gemm(image, loader, walk, _problem(checked, image, loader))
    return Chosen(checked, selector.select(gemm.problem.bucket(), (*gemm.problem[:4], w.shape[-1])), gemm)


def pointwise_filters(checked: Checked) -> tuple[View, ...]:
    """B, or its gate and up halves."""
    w = checked.w
    return b_parts(w.reshaped((w.shape[0], w.shape[-1]), (w.strides[0], w.strides[-1])), checked.formula)


def _matrices(checked: Checked) -> tuple[View, tuple[View, ...]] | None:
    """A and B, if the convolution is a plain product. An image whose pixels are not rows will be copied."""
    x, axes = checked.x, checked.axes
    if checked.groups > 1 or not all(axis.taps == 1 and axis.stride == 1 and axis.padded == axis.size for axis in axes):
        return None
    shape, stride = (math.prod(x.shape[:-1]), x.shape[-1]), merged_stride(x.shape[:-1], x.strides[:-1])
    a = repack.aligned_rows(x.name, shape, x.dtype) if stride is None else x.reshaped(shape, (stride, x.strides[-1]))
    return a, pointwise_filters(checked)


def loadable(x: View, groups: int, channels: int) -> View:
    """The image with `channels` in each group, in runs that start on 16 bytes, or on 8 if that is all of them.

    Where `x` is not like that, the result is scratch for a copy of it.
    """
    shape, unpadded = (*x.shape[:-1], groups * channels), x.shape[-1] == groups * channels
    if not x.elements or (unpadded and x.aligned(ALIGNMENT if channels * x.size >= ALIGNMENT else ALIGNMENT // 2)):
        return x._replace(shape=shape)
    if unpadded and x.shape[-1] >= WIDE:
        return repack.aligned_rows(x.name, shape, x.dtype)
    return View.scratch(x.name, shape, dense_strides(shape), x.dtype).broadcast(shape)


def filters_fit(checked: Checked) -> bool:
    """Whether the filters are the rows of B as they lie."""
    w, depth = checked.w, Packing.like(checked.w).depth
    if not depth or checked.flat:
        return True
    contiguous = depth == math.prod(w.shape[1:]) and merged_stride(w.shape[1:], w.strides[1:]) == 1
    return bool(contiguous and w.reshaped((1, 1), (w.strides[0], 1)).aligned(ALIGNMENT))


def check_limits(x: View, w: View, axes: Sequence[Axis]) -> None:
    if any(axis.padded > MAX_REACH for axis in axes):
        raise ArgumentError("x's height and width, with their padding, may each be at most 2^28.")
    if len(axes) > 2 and any(axis.padded >= 2**15 for axis in axes[:2]):
        raise ArgumentError("a volume's depth and height, with their padding, must each be less than 2^15.")
    sizes = x.shape[0] * math.prod(axis.out for axis in axes), w.shape[0], x.shape[-1], 8 * math.prod(w.shape[1:])
    if any(size > MAX_EXTENT for size in sizes):
        raise ArgumentError(
            f"the pixels and channels may each number {MAX_EXTENT:,}, and a filter's elements an eighth of that."
        )


def _broadcast(checked: Checked) -> Checked:
    (x, w), out = (view.broadcast(view.shape) for view in (checked.x, checked.w)), checked.outputs
    check_limits(x, w, checked.axes)
    operands = dict(checked.operands)
    for name, _ in checked.formula.plain_arrays:
        if isinstance(operand := operands[name], View):
            operands[name] = operand.broadcast(out.shape)
    return dataclasses.replace(checked, x=x, w=w, operands=operands)


def _loading(checked: Checked) -> tuple[View, Loader, Im2col | None]:
    channels, axes = pad_channels.padded(checked.w.shape[-1], checked.w.size), checked.axes
    if not channels:  # K is 0, so nothing is read
        return checked.x.reshaped((*checked.outputs.shape[:-1], 0), (0,) * len(checked.x.shape)), Loader.TILED, None
    x = loadable(checked.x, checked.groups, channels)
    if channels * x.size % ALIGNMENT or only_gathers(x):
        return x, Loader.GATHER, None
    pointwise = all(axis.taps == 1 for axis in axes)
    if pointwise and all(axis.stride == 1 and axis.padded == axis.size for axis in axes) and repack.is_rows(x, True):
        return x, Loader.TILED, None
    # A stage is some channels of one tap. A lone tap may end sooner, where the tensor map does.
    whole = channels * x.size % STAGE_BYTES == 0 or (pointwise and checked.groups == 1 and channels >= WIDE)
    return (x, Loader.IM2COL, walk) if whole and (walk := walk_of(axes)) else (x, Loader.GATHER, None)


def only_gathers(x: View) -> bool:
    repeats = any(extent > 1 and not stride for extent, stride in zip(x.shape, x.strides, strict=True))
    return repeats or not x.elements or not x.addressable()


def walk_of(axes: Sequence[Axis]) -> Im2col | None:
    """If a tensor map can hold it."""
    axes = axes[::-1]
    lower, upper = tuple(-axis.padding for axis in axes), tuple(axis.padding_after - axis.span + 1 for axis in axes)
    walk = Im2col(lower, upper, tuple(axis.stride for axis in axes))
    return walk if walk.fits([axis.span for axis in axes]) else None


def _problem(checked: Checked, image: View, loader: Loader) -> Problem:
    """Each pixel of the output is a row, and each group a batch. A pitch of 0 stands for rows that start on lines."""
    w, shape, k = checked.w, checked.outputs.shape, Packing.like(checked.w).depth
    filter_pitch = w.strides[0] if filters_fit(checked) and w.shape[0] > checked.groups else 0
    pitches = gcd(*image.strides[:-1]) * image.size, filter_pitch * w.size, _out_pitch(checked)
    sizes = math.prod(shape[:-1]), shape[-1] // checked.groups, k, checked.groups
    problem = Problem.of(*sizes, checked.types.out_bytes, pitches)
    return problem._replace(a_share=distinct_share(checked.axes), gathered=loader is Loader.GATHER)


def distinct_share(axes: Sequence[Axis]) -> float:
    return _reuse(math.prod(x.taps for x in axes), math.prod(x.stride for x in axes))


def _out_pitch(checked: Checked) -> int:
    out = checked.outputs.first_matrix(checked.formula)
    if not (out and repack.is_rows(out, contiguous=True)):
        return 0
    return (merged_stride(checked.outputs.shape[:-1], out.strides[:-1]) or 0) * out.size


@opaque
def _reuse(taps: int, step: int) -> float:
    """The share of A's elements that are distinct, in an image large enough that its border does not count."""
    return min(1.0, step / taps)
