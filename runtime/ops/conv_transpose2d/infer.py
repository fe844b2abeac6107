"""Checks a transposed convolution, and declares its result."""

import math
from typing import NamedTuple

from ...core.errors import ArgumentError
from ...epilogue import Epilogue
from ...planning.call import Call
from ...planning.operation import DTypeLike
from ..conv2d import infer as forward
from ..conv2d.infer import AXIS_NAMES, Axis, Checked

MAX_PHASES = 1024


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before and after each axis
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    layout: str
    epilogue: str | None
    out_dtype: DTypeLike
    precision: str | None


def infer(call: Call[Options]) -> Checked:
    """Its axes are those of the convolution that would take the output to the size of `x`."""
    options, (formula, types) = call.options, forward.program_of(call)
    if reason := epilogue_fault(formula):
        raise ArgumentError(reason)
    x, shown = forward.image_of(call.arrays["x"], options.layout)
    w = forward.filter_of(call.arrays["w"], options.layout)
    if x.shape[-1] != w.shape[0] or w.shape[0] % options.groups:
        raise ArgumentError(
            f"x has {x.shape[-1]} channels, and the first axis of w has {w.shape[0]}. They must agree, and make"
            f" {options.groups} group(s). Check layout= if these are not the channels."
        )
    if math.prod(options.stride) > MAX_PHASES:
        raise ArgumentError(f"stride is {options.stride}, and those may multiply to at most {MAX_PHASES:,}.")
    axes = tuple(_axis(index, x.shape[1 + index], w.shape[1 + index], options) for index in range(len(options.stride)))
    sizes, op = (*(axis.size for axis in axes), w.shape[-1] * options.groups), f"conv_transpose{len(axes)}d"
    outputs, operands = forward.declare(call, formula, types, x, shown, sizes)
    return Checked(x, w, None, outputs, axes, options.groups, formula, operands, types, None, op)


def epilogue_fault(formula: Epilogue) -> str:
    in_place = all(x.kind == "element" for x in formula.outputs.values()) and not (formula.indexed or formula.rotations)
    if in_place and formula.sums == 1 and not formula.terms & {"m", "n"}:
        return ""
    return (
        "a transposed convolution's epilogue is a function of acc and of its operands at the same place. It has no"
        " reductions, computed indices, rotations, m or n."
    )


def _axis(index: int, size: int, taps: int, options: Options) -> Axis:
    stride, dilation, extra = (x[index] for x in (options.stride, options.dilation, options.output_padding))
    axis = Axis(0, taps, stride, dilation, options.padding[2 * index], options.padding[2 * index + 1])
    if extra >= stride:
        raise ArgumentError(f"output_padding is {extra}, and must be less than the stride, which is {stride}.")
    out = (size - 1) * stride + axis.span + extra - axis.padded
    if not (size and taps) or out < 0:
        raise ArgumentError(
            f"the {AXIS_NAMES[index - len(options.stride)]} is {size} in x and {taps} in w, and would be {out} in the"
            " output. The first two must be 1 or more, and the padding must not exceed the output."
        )
    return axis._replace(size=out)
