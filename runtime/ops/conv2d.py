"""Plans a convolution: checks the call, and makes it a GEMM whose A is the image, or a depthwise launch."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import cost, epilogue
from ..core import manifest
from ..core.errors import ArgumentError, ArgumentTypeError, no_kernel
from ..core.manifest import Kernel
from ..dtypes import FLOATS
from ..planning import tensormap
from ..planning.launch import HostScalar, Launch, Value
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.tensormap import Im2col
from ..planning.views import ALIGNMENT, View, dense_strides, merged_stride
from ..schedule import Problem
from . import gemm_arguments, gemm_launch, gemm_spec, pad_channels, repack
from .conv2d_arguments import Arguments, Options, factors
from .operands import read_formula
from .pack_filter import Packing, by_taps

ARRAYS = ("x", "w")
OUTPUTS = ("out",)
REPACK_ADVICE = "Use pack_filter, and channels-last arrays whose channels are 4 or a multiple of 8."
LOADERS = ("tiled", "im2col", "gather")
DTYPES = FLOATS
STAGE_BYTES = 128  # of one pixel

_WIDE = 32  # channels, from which the transposing copy is the quicker one
_DEPTHWISE_PIXELS, _DEPTHWISE_CHANNELS = 4, 8  # of one thread


@dataclass(frozen=True)
class Spec(gemm_spec.Types):
    """A convolution kernel in the manifest. Unless it is depthwise, it has a GEMM's keys too."""

    depthwise: bool
    shapes: tuple[dict[str, int], ...]


@dataclass(frozen=True)
class ConvRequest(gemm_spec.Types):
    arch: str
    sms: int
    depthwise: bool
    op: str = "conv2d"

    def config(self) -> dict[str, object]:
        keys = {"name": f"{'depthwise' if self.depthwise else 'conv'}_{self.dtype['a']}", "op": "conv2d"}
        return {**keys, **self.keys(), "depthwise": "true" * self.depthwise}


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    return manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'").checked(kernel)


def plan(
    planner: Planner,
    operand_names: Sequence[str],
    name: str | None,
    source: object,
    out_dtype: object,
    precision: object,
    schedule: object,
    splits: object,
    *geometry: Any,
) -> tuple[Report, Sequence[View]]:
    (x, w), options = factors(planner), Options(*geometry)
    named = [spec_of(kernel) for kernel in planner.offer(AnyKernel("conv2d", planner.device.arch))] if name else []
    operands = dict(zip(operand_names, planner.inputs[2:], strict=True))
    formula = read_formula(epilogue.CONV, named[0].epilogue if named and source is None else source, operands)
    types = gemm_spec.Types.of(planner, (x, w), precision, out_dtype, formula, operands, named)
    if types.dtype["out"] not in FLOATS:
        raise ArgumentTypeError(f"out_dtype is {out_dtype}, and must be fp16, bf16 or fp32.")
    given = Arguments.of(planner, x, w, options, formula.gated, types.dtype["out"])
    kinds = {key: kind for key, kind in formula.operands if not kind.endswith("scalar")}
    spread = {key: given.spread(formula, key, x) for key, x in operands.items() if key in kinds and isinstance(x, View)}

    request = ConvRequest(**types.fields(), arch=planner.device.arch, sms=planner.sms, depthwise=given.depthwise)
    kernels = [kernel for kernel in planner.offer(request) if types.served_by(spec_of(kernel))]
    if not kernels:
        raise types.refusal(name, named) if name else no_kernel(request.config())
    direct = [kernel for kernel in kernels if spec_of(kernel).depthwise and given.depthwise]
    implicit = [kernel for kernel in kernels if not spec_of(kernel).depthwise]
    if not direct and not implicit:
        reason = f"kernel '{name}' is depthwise, and needs as many groups as there are channels and filters, 2 or more."
        raise ArgumentError(reason) if name else no_kernel(request.config())
    implicit, choice = gemm_spec.with_schedule(implicit, schedule, splits)
    if not given.out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()

    # From here on the pixels are one axis, and each group is a batch.
    staged = given.out if repack.is_rows(given.out, contiguous=True) else repack.packed_like(planner, given.out)
    groups = 1 if direct else given.groups
    out = _by_groups(repack.as_rows(planner, staged), groups)
    for key, view in spread.items():
        operands[key] = _by_groups(repack.as_rows(planner, view, contiguous=kinds[key] == "element"), groups)
    flat = w if options.packing else None
    if direct:
        report = _launch_depthwise(planner, given, flat, direct[0], out, formula, operands)
    else:
        x, loader, walk = _image(planner, given)
        b = _filters(planner, given, flat)
        n = b.shape[1] // (1 + formula.gated)
        parts = tuple(b.narrowed(1, part * n, n) for part in range(1 + formula.gated))
        a = _by_groups(repack.as_rows(planner, x), groups) if loader == "tiled" else x
        product = gemm_arguments.Arguments(a, parts, out, formula, operands)
        problem = _problem(given, x, product, loader)
        kernel = min(implicit, key=lambda kernel: gemm_launch.rank(planner, kernel, problem, choice))
        if (won := planner.tuned(implicit, *problem[:4], given.w.shape[3])) and not choice:
            kernel, choice = won
        values = _image_values(given, x, groups) | {"loader": LOADERS.index(loader)}
        if loader != "tiled":
            values |= {"a": x if walk else None, "a_edge": None, "a_batched": 0, **gemm_launch.address_values("a", x)}
        report = gemm_launch.launch(planner, product, problem, kernel, choice, values, walk)
    if staged is not given.out:
        repack.copy(planner, staged, given.out)
    alike = [key for key, view in spread.items() if (view.strides, view.size) == (given.out.strides, given.out.size)]
    inputs = [view for view in planner.inputs if isinstance(view, View) and view.name in alike]
    return report, [view for view in inputs if view.slot >= len(ARRAYS) and kinds[view.name] == "element"]


def _by_groups(rows: View, groups: int) -> View:
    """`[pixel, channel]` as `[group, pixel, channel]`."""
    (pixels, channels), (stride, step) = rows.shape, rows.strides
    shape = (groups, pixels, channels // groups)
    return rows._replace(shape=shape, strides=(shape[2] * step, stride, step)).broadcast(shape)


def _aligned_image(planner: Planner, x: View, groups: int, channels: int) -> View:
    """With `channels` in each group, in runs that start on 16 bytes, or on 8 if that is all of them."""
    have = x.shape[3] // groups
    if not x.elements or (have == channels and x.aligned(min(ALIGNMENT, channels * x.size))):
        return x._replace(shape=(*x.shape[:3], groups * channels))
    if have == channels and x.shape[3] >= _WIDE:
        repack.copy(planner, x, target := repack.packed_like(planner, x))
        return target
    planner.repacks.append(x.name)
    shape = (*x.shape[:3], groups, channels)
    target = planner.scratch(x.name, shape, dense_strides(shape), x.dtype)
    source = x._replace(shape=(*x.shape[:3], groups, have), strides=(*x.strides[:3], have * x.strides[3], x.strides[3]))
    pad_channels.copy(planner, source, target)
    shape = (*x.shape[:3], groups * channels)
    return target._replace(shape=shape, strides=dense_strides(shape)).broadcast(shape)


def _image(planner: Planner, given: Arguments) -> tuple[View, str, Im2col | None]:
    """The image as a kernel can take it, and how its pixels are loaded."""
    channels, axes = pad_channels.padded(given.w.shape[3], given.w.size), (given.width, given.height)
    x = _aligned_image(planner, given.x, given.groups, channels)
    if not channels:
        return (
            given.out.narrowed(3, 0, 0).broadcast((*given.out.shape[:3], 0))._replace(strides=(0,) * 4),
            "tiled",
            None,
        )
    repeats = any(extent > 1 and not stride for extent, stride in zip(x.shape, x.strides, strict=True))
    if repeats or not x.elements or channels * x.size % ALIGNMENT or not tensormap.addressable(x):
        return x, "gather", None
    if all(axis[1:3] == (1, 1) and axis.padded == axis.size for axis in axes) and repack.is_rows(x, contiguous=True):
        return x, "tiled", None
    lower, upper = [-axis.padding for axis in axes], [axis.padding_after - axis.span + 1 for axis in axes]
    walk = Im2col(lower, upper, [axis.stride for axis in axes])
    # A stage is some channels of one tap. A lone tap may end sooner, where the tensor map does.
    whole = channels * x.size % STAGE_BYTES == 0 or (
        given.groups == 1 and channels >= _WIDE and all(x.taps == 1 for x in axes)
    )
    return (x, "im2col", walk) if whole and walk.fits(max(axis.span for axis in axes)) else (x, "gather", None)


def _filters(planner: Planner, given: Arguments, flat: View | None) -> View:
    """B: `[group, filter, element]`."""
    w, packing = given.w, Packing.of(given.w.shape, "ohwi", given.w.dtype)
    in_place = packing.depth == math.prod(w.shape[1:]) and merged_stride(w.shape[1:], w.strides[1:]) == 1
    if (
        packing.depth
        and flat is None
        and not (in_place and w._replace(shape=(1, 1), strides=(w.strides[0], 1)).aligned(ALIGNMENT))
    ):
        planner.repacks.append(w.name)
        target = packing.filters(planner.scratch(w.name, (packing.filter_elements,), (1,), w.dtype), padded=True)
        pad_channels.copy(planner, w, target)
        w = target
    shape = (given.groups, packing.outputs // given.groups, packing.depth)
    return w._replace(shape=shape, strides=(shape[1] * w.strides[0], w.strides[0], 1)).broadcast(shape)


def _problem(given: Arguments, x: View, product: gemm_arguments.Arguments, loader: str) -> Problem:
    (groups, m, n), k = product.out.shape, product.b[0].shape[2]
    pitches = [
        math.gcd(*x.strides[:3]) * x.size,
        *(view.strides[1] * view.size for view in (product.b[0], product.out)),
    ]
    problem = Problem.of(m, n, k, groups, product.out.size, pitches)
    return problem._replace(a_share=min(1.0, x.elements / max(groups * m * k, 1)), gathered=loader == "gather")


def _image_values(given: Arguments, x: View, groups: int) -> dict[str, Value]:
    channels, image = x.shape[3] // groups, x if x.elements else None
    if not image:  # nothing is read, but a gather still divides by the channels and aligns its addresses
        channels, x = channels or ALIGNMENT, x._replace(strides=(0,) * 4)
    values: dict[str, Value] = {
        "image": image,
        "channels": channels,
        "image_step": x.strides[0],
        "group_step": channels,
    }
    for name, axis, step in (("height", given.height, x.strides[1]), ("width", given.width, x.strides[2])):
        values |= {name: axis.size, f"{name}_out": axis.out, f"{name}_step": step}
        values |= {f"{name}_{key}": getattr(axis, key) for key in ("taps", "stride", "dilation", "padding")}
    taps, values["stage_channel"] = divmod(STAGE_BYTES // x.size, channels)
    values["stage_row"], values["stage_column"] = divmod(taps, given.width.taps)
    return values


def _launch_depthwise(
    planner: Planner,
    given: Arguments,
    flat: View | None,
    kernel: Kernel,
    out: View,
    formula: epilogue.Epilogue,
    operands: dict[str, View | HostScalar],
) -> Report:
    packing, lines = Packing.of(given.w.shape, "ohwi", given.w.dtype), math.prod(given.out.shape[:2])
    vectors = -(-packing.outputs // _DEPTHWISE_CHANNELS)
    if (threads := lines * -(-given.width.out // _DEPTHWISE_PIXELS) * vectors) >= 2**31:
        raise ArgumentError("the output is too large for a depthwise kernel. Split the batch.")
    x = _aligned_image(planner, given.x, 1, vectors * _DEPTHWISE_CHANNELS)
    taps = by_taps(given.w)
    if flat is not None:
        taps = packing.taps(flat.narrowed(0, packing.filter_elements, 1))
    elif packing.outputs % 8 or not taps.aligned(ALIGNMENT) or merged_stride(taps.shape[:2], taps.strides[:2]) is None:
        planner.repacks.append(taps.name)
        source, taps = taps, packing.taps(planner.scratch(taps.name, (packing.tap_elements,), (1,), taps.dtype))
        pad_channels.copy(planner, source, taps)

    values = _image_values(given, x, 1) | {
        "filter": taps,
        "filter_stride": merged_stride(taps.shape[:2], taps.strides[:2]),
    }
    values |= {"d_data": out, "d_stride": out.strides[1], "d_aligned": int(out.aligned(ALIGNMENT))}
    values |= {"lines": lines, "n": packing.outputs}
    for key, kind in formula.operands:
        values[f"x_{key}"] = operand = operands[key]
        if isinstance(operand, View) and kind != "device_scalar":
            values[f"stride_{key}"] = operand.strides[2 if kind == "column" else 1]
    planner.launches.append(Launch(kernel, repack.blocks_for(planner, -(-threads // kernel.launch.block)), values))
    time = cost.copy_us((x.elements * x.size + out.elements * out.size) // 2, planner.device)
    return planner.report(kernel, "data_parallel", planner.sms, time)
