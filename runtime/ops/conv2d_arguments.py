"""A convolution's arguments: checks them, and gives every array the axes (image, row, column, channel)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.errors import ArgumentError, ArgumentTypeError
from ..epilogue import INDICES, Epilogue
from ..planning.launch import HostScalar
from ..planning.options import is_whole
from ..planning.plan import Planner
from ..planning.views import View, broadcasts_to
from .gemm_arguments import MAX_EXTENT
from .pack_filter import Packing

MAX_REACH = 2**28  # of an axis with its padding, so that sums of positions fit in 32 bits
LAYOUTS = {"nhwc": (0, 1, 2, 3), "nchw": (0, 2, 3, 1)}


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


class Options(NamedTuple):
    stride: object
    padding: object
    dilation: object
    groups: object
    layout: object
    packing: Packing | None  # of a packed filter, whose array is flat


@dataclass(frozen=True)
class Arguments:
    x: View
    w: View  # (filter, row, column, channel of the group)
    out: View
    height: Axis
    width: Axis
    groups: int
    order: tuple[int, ...]  # takes the caller's axes to ours

    @staticmethod
    def of(planner: Planner, x: View, w: View, options: Options, gated: bool, out_dtype: str) -> "Arguments":
        if not isinstance(options.layout, str) or options.layout not in LAYOUTS:
            raise ArgumentError(f"layout must be 'nhwc' or 'nchw', not {options.layout!r}.")
        order = LAYOUTS[options.layout]
        for view, names in ((x, "NHWC"), (w, "KRSC"))[: 1 if options.packing else 2]:
            if len(view.shape) != 4:
                wanted = ", ".join(names[order.index(axis)] for axis in range(4))
                raise ArgumentError(f"{view.name} has shape {list(view.shape)}, and must be [{wanted}].")
        x, w = x.permuted(*order), options.packing.filters(w) if options.packing else w.permuted(*order)
        groups = _groups(options.groups, x, w, gated)
        height, width = _axes(x, w, options)

        shape = (x.shape[0], height.out, width.out, w.shape[0] // (1 + gated))
        if max(math.prod(shape[:3]), w.shape[0], x.shape[3], 8 * math.prod(w.shape[1:])) > MAX_EXTENT:
            raise ArgumentError(
                f"the pixels and channels may each number {MAX_EXTENT:,}, and a filter's elements an eighth of that."
            )
        # As in torch, the result lies in memory as the input does.
        channels_last = x.strides[3] == 1 and height.size * width.size > 1
        given = tuple(shape[order.index(axis)] for axis in range(4))
        out = planner.output(given, out_dtype, order=order if channels_last else None).permuted(*order)
        return Arguments(x.broadcast(x.shape), w.broadcast(w.shape), out.broadcast(shape), height, width, groups, order)

    @property
    def depthwise(self) -> bool:
        return self.groups == self.x.shape[3] == self.w.shape[0] == self.out.shape[3] > 1

    def spread(self, formula: Epilogue, name: str, operand: View) -> View:
        """A vector or matrix of the epilogue, with the output's axes."""
        kind, shape = dict(formula.operands)[name], self.out.shape
        given = tuple(shape[self.order.index(axis)] for axis in range(4))
        wanted = {"column": shape[3:], "row": shape[:3], "element": given}[kind]
        if kind == "row" and operand.shape == (math.prod(wanted),):
            step = operand.strides[0]
            operand = operand._replace(shape=wanted, strides=(wanted[1] * wanted[2] * step, wanted[2] * step, step))
        if not broadcasts_to(operand.shape, wanted) or (kind == "column" and operand.shape != wanted):
            raise ArgumentError(
                f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}."
            )
        operand = operand.broadcast(wanted)
        if kind == "row":
            operand = operand._replace(shape=(*wanted, 1), strides=(*operand.strides, 0))
        return (operand.permuted(*self.order) if kind == "element" else operand).broadcast(shape)


def factors(planner: Planner) -> tuple[View, View]:
    x, w = planner.inputs[:2]
    if isinstance(x, HostScalar) or isinstance(w, HostScalar):
        raise ArgumentTypeError("x and w must be arrays, not numbers.")
    if x.dtype != w.dtype:
        raise ArgumentTypeError(
            f"x is {x.dtype} and w is {w.dtype}, and they must agree. pack_filter converts a filter."
        )
    return x, w


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = value if isinstance(value, tuple) else (value, value)
    if len(pair) != 2 or not all(is_whole(item, least, MAX_REACH) for item in pair):
        raise ArgumentError(f"{name} must be a whole number from {least} to 2^28, or a pair of them, not {value!r}.")
    return int(pair[0]), int(pair[1])


def _groups(groups: Any, x: View, w: View, gated: bool) -> int:
    if not is_whole(groups, 1):
        raise ArgumentError(f"groups must be a positive integer, not {groups!r}.")
    if x.shape[3] != groups * w.shape[3]:
        raise ArgumentError(
            f"x has {x.shape[3]} channels, and w has {w.shape[3]} for each of {groups} group(s). Check layout= if these"
            " are not the channels."
        )
    if w.shape[0] % groups:
        raise ArgumentError(f"w has {w.shape[0]} filters, which do not make {groups} groups.")
    if gated and (groups > 1 or w.shape[0] % 2):
        raise ArgumentError("'gate' and 'up' need an even number of filters, in one group.")
    return int(groups)


def _axes(x: View, w: View, options: Options) -> list[Axis]:
    strides, dilations = _pair("stride", options.stride, 1), _pair("dilation", options.dilation, 1)
    padding: Any = 0 if options.padding == "valid" else options.padding
    if isinstance(padding, str) and padding != "same":
        raise ArgumentError(f"padding must be 'same', 'valid' or numbers of pixels, not {padding!r}.")
    sides = padding if isinstance(padding, tuple) and len(padding) == 2 else (padding, padding)
    axes = []
    for name, size, taps, stride, dilation, side in zip(
        ("height", "width"), x.shape[1:3], w.shape[1:3], strides, dilations, sides, strict=True
    ):
        axis = Axis(size, taps, stride, dilation, 0, 0)
        if padding == "same":  # as in TensorFlow, and in torch at stride 1: any odd pixel goes after
            total = max((-(-size // stride) - 1) * stride + axis.span - size, 0)
            side = (total // 2, total - total // 2)
        before, after = _pair("padding", side, 0)
        axes.append(axis := axis._replace(padding=before, padding_after=after))
        if not taps or not axis.span <= axis.padded <= MAX_REACH:
            raise ArgumentError(
                f"the filter's {name} is {taps and axis.span} with its dilation, and x's is {axis.padded} with its"
                " padding. The filter must fit, and have a tap, and x's may be at most 2^28."
            )
    return axes
