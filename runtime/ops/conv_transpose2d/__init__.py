"""A transposed convolution, which is also the gradient of a convolution's image."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import ArgumentError
from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from ..conv2d.infer import checked_each, checked_groups, checked_layout, checked_padding
from .infer import Options, infer
from .phases import bind, choose

OPERATION = Operation(
    name="conv_transpose2d",
    arrays=("x", "w"),
    options=Options,
    dtypes=ALL_DTYPES,
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice="Use channels-last arrays whose channels are 4 or a multiple of 8.",
)


def conv_transpose2d(
    self: Caller,
    x: Any,
    w: Any,
    /,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | Sequence[int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "nhwc",
    epilogue: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """The epilogue of `x [N, H, W, K]` spread by `w [K, R, S, C / groups]`, which gives C channels."""
    geometry = stride, padding, output_padding, dilation, groups
    options = checked_options(2, *geometry, checked_layout(layout), epilogue, out_dtype, precision)
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)


def checked_options(
    axes: int,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
    layout: str,
    epilogue: str | None,
    out_dtype: object,
    precision: str | None,
) -> Options:
    if (margins := checked_padding(padding, axes)) is None:
        raise ArgumentError("a transposed convolution has no padding='same'. Give the pixels to leave out.")
    return Options(
        checked_each("stride", stride, 1, axes),
        margins,
        checked_each("output_padding", output_padding, 0, axes),
        checked_each("dilation", dilation, 1, axes),
        checked_groups(groups),
        layout,
        epilogue,
        out_dtype if out_dtype is None else checked_out_dtype(out_dtype),
        precision,
    )
