"""Checks a transposed convolution, and declares its result."""

from typing import NamedTuple

from ...core.errors import ArgumentError
from ...epilogue import Epilogue
from ...planning.call import Call
from ...planning.operation import DTypeLike
from ..conv2d import infer as forward
from ..conv2d.infer import Axis, Checked

NAME = "conv_transpose2d"
MAX_PHASES = 1024


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # above, below, left and right
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    layout: str
    epilogue: str | None
    out_dtype: DTypeLike
    precision: str | None


def infer(call: Call[Options]) -> Checked:
    """Its height and width are those of the convolution that would take the output to the size of `x`."""
    options, (formula, types) = call.options, forward.program_of(call)
    if reason := epilogue_fault(formula):
        raise ArgumentError(reason)
    x, shown = forward.image_of(call.arrays["x"], options.layout)
    w = forward.filter_of(call.arrays["w"], options.layout)
    if x.shape[3] != w.shape[0] or w.shape[0] % options.groups:
        raise ArgumentError(
            f"x has {x.shape[3]} channels, and the first axis of w has {w.shape[0]}. They must agree, and make"
            f" {options.groups} group(s). Check layout= if these are not the channels."
        )
    if options.stride[0] * options.stride[1] > MAX_PHASES:
        raise ArgumentError(f"stride is {options.stride}, and the two may multiply to at most {MAX_PHASES:,}.")
    height, width = (_axis(index, x.shape[1 + index], w.shape[1 + index], options) for index in range(2))
    sizes = height.size, width.size, w.shape[3] * options.groups
    outputs, operands = forward.declare(call, formula, types, x, shown, sizes)
    return Checked(x, w, None, outputs, height, width, options.groups, formula, operands, types, None, NAME)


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
            f"the {('height', 'width')[index]} is {size} in x and {taps} in w, and would be {out} in the output. The"
            " first two must be 1 or more, and the padding must not exceed the output."
        )
    return axis._replace(size=out)
