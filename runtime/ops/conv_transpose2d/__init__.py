"""A transposed convolution, which is also the gradient of a convolution's image."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import ArgumentError
from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from ..conv2d.infer import checked_groups, checked_layout, checked_padding, checked_pair
from .infer import NAME, Options, infer
from .phases import bind, choose

OPERATION = Operation(
    name=NAME,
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
    if (margins := checked_padding(padding)) is None:
        raise ArgumentError("a transposed convolution has no padding='same'. Give the pixels to leave out.")
    options = Options(
        checked_pair("stride", stride, 1),
        margins,
        checked_pair("output_padding", output_padding, 0),
        checked_pair("dilation", dilation, 1),
        checked_groups(groups),
        checked_layout(layout),
        epilogue,
        out_dtype if out_dtype is None else checked_out_dtype(out_dtype),
        precision,
    )
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)
