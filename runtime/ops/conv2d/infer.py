"""Checks a convolution, and declares the result.

Every array is given the axes (image, row, column, channel). A volume has its planes before its rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import FLOATS
from ...epilogue import EPILOGUE, Epilogue
from ...integers import ceil_div, is_whole, maximum
from ...planning.arguments import HostScalar
from ...planning.call import Call, Operands
from ...planning.operation import DTypeLike
from ...planning.views import View, broadcasts_to, dense_strides
from ...product.infer import asked_schedule, infer_types, read_epilogue, wrong_shape
from ...product.outputs import Axes, Outputs, declare_outputs, with_indexed_operands
from ...product.schedule import Choice
from ...product.spec import Types
from ..pack_filter import Packing
from .turned import Turned

MAX_REACH = 2**28  # of an axis with its padding, so that sums of positions fit in 32 bits
# Which of our axes each of a caller's is. A line is an image of one row.
LAYOUTS = {"nhwc": (0, 1, 2, 3), "nchw": (0, 3, 1, 2), "nlc": (0, 2, 3), "ncl": (0, 3, 2)}
LAYOUTS |= {"ndhwc": (0, 1, 2, 3, 4), "ncdhw": (0, 4, 1, 2, 3)}
OF_IMAGES, OF_LINES, OF_VOLUMES = ("nhwc", "nchw"), ("nlc", "ncl"), ("ndhwc", "ncdhw")
AXIS_NAMES = ("depth", "height", "width")
CONV = EPILOGUE._replace(reserved=(*EPILOGUE.reserved, "stride", "padding", "dilation", "groups", "layout"))


class Options(NamedTuple):
    stride: tuple[int, ...]  # along any depth, the height and the width, as is the dilation
    padding: tuple[int, ...] | None  # before and after each of those; None for "same"
    dilation: tuple[int, ...]
    groups: int
    layout: str
    epilogue: str | None
    out_dtype: DTypeLike
    precision: str | None
    schedule: str | None
    splits: int | None
    packing: Packing | None  # of a packed filter, whose array is flat


class Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    padding: int
    padding_after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.padding + self.size + self.padding_after

    @property
    def out(self) -> int:
        return (self.padded - self.span) // self.stride + 1


@dataclass(frozen=True)
class Checked:
    x: View
    w: View  # (filter, row, column, channel of the group)
    flat: View | None  # all of a packed filter
    outputs: Outputs
    axes: tuple[Axis, ...]
    groups: int
    formula: Epilogue
    operands: Operands  # a vector or a matrix has the output's axes, or axes of extent 1 in their place
    types: Types
    asked: Choice | None
    op: str  # whose kernels serve it
    turned: Turned | None = None  # another view of `w`, which is then a copy that need not be made


def infer(call: Call[Options]) -> Checked:
    options, (formula, types) = call.options, program_of(call)
    (x, shown), flat = image_of(call.arrays["x"], options.layout), call.arrays["w"] if options.packing else None
    w = options.packing.filters(flat) if options.packing and flat else filter_of(call.arrays["w"], options.layout)
    op = f"conv{len(x.shape) - 2}d"
    if len(w.shape) != len(x.shape):
        raise ArgumentError(f"w was packed for conv{len(w.shape) - 2}d, and not for {op}.")
    _check_groups(options.groups, x, w, formula)
    axes = axes_of(x.shape[1:-1], w.shape[1:-1], options)
    outputs, operands = declare(call, formula, types, x, shown, (*(y.out for y in axes), w.shape[0] // types.sums))
    asked = asked_schedule(options.schedule, options.splits)
    return Checked(x, w, flat, outputs, axes, options.groups, formula, operands, types, asked, op)


def program_of(call: Call[Any]) -> tuple[Epilogue, Types]:
    options, x, w = call.options, call.arrays["x"], call.arrays["w"]
    if x.dtype not in FLOATS:
        raise ArgumentTypeError(f"x has dtype {x.dtype}, and must be one of {', '.join(FLOATS)}.")
    if x.dtype != w.dtype:
        raise ArgumentTypeError(
            f"x is {x.dtype} and w is {w.dtype}, and they must agree. pack_filter converts a filter."
        )
    formula = read_epilogue(call, CONV, options.epilogue)
    return formula, infer_types(call, x, w, formula, options.precision, options.out_dtype)


def image_of(x: View, layout: str) -> tuple[View, tuple[int, ...]]:
    """With our axes, and those of them that it had. As in torch, it may lack the batch."""
    shown = LAYOUTS[layout][len(x.shape) == len(layout) - 1 :]
    letters = "N-LC" if layout in OF_LINES else "NHWC" if layout in OF_IMAGES else "NDHWC"
    return _with_our_axes(x, shown, letters), shown


def filter_of(w: View, layout: str) -> View:
    return _with_our_axes(w, LAYOUTS[layout], "KTRSC" if layout in OF_VOLUMES else "KRSC")


def declare(
    call: Call[Any], formula: Epilogue, types: Types, x: View, shown: tuple[int, ...], sizes: tuple[int, ...]
) -> tuple[Outputs, Operands]:
    """`sizes` are the output's but for the batch. As in torch, it has the axes of `x`, and its order in memory."""
    axes = Axes((x.shape[0], *sizes), 0, shown, bool(x.strides[-1] == 1 and math.prod(x.shape[1:-1]) > 1))
    outputs, operands = declare_outputs(call, formula, types, axes), with_indexed_operands(call.operands, formula, axes)
    for name, kind in formula.plain_arrays:
        operands[name] = _operand(operands[name], kind, axes.shape, LAYOUTS[call.options.layout])
    return outputs, operands


def checked_layout(layout: object, allowed: tuple[str, str] = OF_IMAGES) -> str:
    if not isinstance(layout, str) or layout not in allowed:
        raise ArgumentError(f"layout must be '{allowed[0]}' or '{allowed[1]}', not {layout!r}.")
    return layout


def checked_geometry(
    axes: int, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, ...], int]:
    strides, margins = checked_each("stride", stride, 1, axes), checked_padding(padding, axes)
    return strides, margins, checked_each("dilation", dilation, 1, axes), checked_groups(groups)


def checked_each(name: str, value: Any, least: int, count: int = 2) -> tuple[int, ...]:
    """One number for all of `count` axes, or one for each."""
    if type(value) is int and least <= value <= MAX_REACH:
        return (value,) * count
    each = value if isinstance(value, (tuple, list)) else (value,) * count
    if len(each) != count or not all([is_whole(x, least, MAX_REACH) for x in each]):  # noqa: C419
        several = "a pair" if count == 2 else "three"
        raise ArgumentError(f"{name} must be a whole number from {least} to 2^28, or {several} of them, not {value!r}.")
    return tuple(map(int, each))


def checked_padding(padding: Any, count: int = 2) -> tuple[int, ...] | None:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentError(f"padding must be 'same', 'valid' or numbers of pixels, not {padding!r}.")
        return None if padding == "same" else (0, 0) * count
    if isinstance(padding, (tuple, list)) and len(padding) == count:
        return tuple([x for axis in padding for x in checked_each("padding", axis, 0)])
    return checked_each("padding", padding, 0, count) * 2


def checked_groups(groups: Any) -> int:
    if not is_whole(groups, 1):
        raise ArgumentError(f"groups must be a positive integer, not {groups!r}.")
    return int(groups)


def _check_groups(groups: int, x: View, w: View, formula: Epilogue) -> None:
    if x.shape[-1] != groups * w.shape[-1]:
        raise ArgumentError(
            f"x has {x.shape[-1]} channels, and w has {w.shape[-1]} for each of {groups} group(s). Check layout= if"
            " these are not the channels."
        )
    if w.shape[0] % groups:
        raise ArgumentError(f"w has {w.shape[0]} filters, which do not make {groups} groups.")
    if fault := filters_fault(formula, w.shape[0], groups, x.shape[-1] if len(x.shape) == 4 else 0):
        raise ArgumentError(fault)


def filters_fault(formula: Epilogue, filters: int, groups: int, channels: int) -> str:
    """Why the epilogue cannot take these filters, or nothing. `channels` is 0 where no depthwise kernel serves."""
    if formula.b_parts > 1 and (groups > 1 or filters % 2):
        return "'gate' and 'up' need an even number of filters, in one group."
    if filters // groups % formula.sums:
        return "acc[2 * n] and acc[2 * n + 1] need an even number of filters in each group."
    if groups > 1 and not groups == channels == filters and filters // groups // formula.sums % formula.span:
        return (
            f"the epilogue's blocks and periods span {formula.span} channels, and each group must give a multiple of"
            " that, unless the convolution is a depthwise one of images."
        )
    return ""


def axes_of(sizes: Sequence[int], taps: Sequence[int], options: Any) -> tuple[Axis, ...]:
    return tuple(_axis(index, *pair, options) for index, pair in enumerate(zip(sizes, taps, strict=True)))


def _axis(index: int, size: int, taps: int, options: Any) -> Axis:
    stride = options.stride[index]
    axis = Axis(size, taps, stride, options.dilation[index], 0, 0)
    if options.padding is None:  # as in TensorFlow, and in torch at stride 1: any odd pixel goes after
        total = maximum((ceil_div(size, stride) - 1) * stride + axis.span - size, 0)
        axis = axis._replace(padding=total // 2, padding_after=total - total // 2)
    else:
        axis = axis._replace(padding=options.padding[2 * index], padding_after=options.padding[2 * index + 1])
    if not taps or axis.span > axis.padded:
        raise ArgumentError(
            f"the filter's {AXIS_NAMES[index - len(options.stride)]} is {taps and axis.span} with its dilation, and"
            f" x's is {axis.padded} with its padding. The filter must fit, and have a tap."
        )
    return axis


def _with_our_axes(view: View, shown: Sequence[int], letters: str) -> View:
    """`letters` has one for each of our axes."""
    if len(view.shape) != len(shown):
        wanted = ", ".join(letters[axis] for axis in shown)
        raise ArgumentError(f"{view.name} has shape {list(view.shape)}, and must be [{wanted}].")
    own = dict(zip(shown, zip(view.shape, view.strides, strict=True), strict=True))
    return view.reshaped(*zip(*(own.get(axis, (1, 0)) for axis in range(len(letters))), strict=True))


def _operand(operand: View | HostScalar, kind: str, shape: tuple[int, ...], order: Sequence[int]) -> View | HostScalar:
    """Checks it against the output's shape as the caller has it, and gives it our axes."""
    if isinstance(operand, HostScalar):
        return operand
    shown = {"column": [len(shape) - 1], "row": sorted(order)[:-1], "element": order}[kind]
    wanted = tuple(shape[axis] for axis in shown)
    if kind == "row" and operand.shape == (math.prod(wanted),):
        operand = operand.reshaped(wanted, [stride * operand.strides[0] for stride in dense_strides(wanted)])
    if not broadcasts_to(operand.shape, wanted) or (kind == "column" and operand.shape != wanted):
        raise wrong_shape(operand, kind, wanted)
    return _with_our_axes(operand, shown[len(shown) - len(operand.shape) :], "-" * len(shape))
