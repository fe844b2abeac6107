"""The gradient of a convolution's filter."""

from collections.abc import Sequence
from typing import Any

from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.schedule import checked_splits
from ..conv2d.infer import checked_each, checked_geometry, checked_layout
from .plan import Options, bind, choose, infer

OPERATION = Operation(
    name="conv2d_filter_grad",
    arrays=("x", "dy"),
    options=Options,
    dtypes=ALL_DTYPES,
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice="Use channels-last arrays whose groups have a multiple of 8 channels.",
)


def conv2d_filter_grad(
    self: Caller,
    x: Any,
    dy: Any,
    /,
    size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "nhwc",
    out_dtype: object = None,
    schedule: str | None = None,
    splits: int | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: None = None,
) -> Any:
    """That of a filter of this height and width, if `conv2d` of `x` with the same options has the gradient `dy`."""
    options = Options(
        checked_each("size", size, 1),
        *checked_geometry(2, stride, padding, dilation, groups),
        checked_layout(layout),
        out_dtype,
        schedule,
        splits if splits is None else checked_splits(splits),
    )
    return self._call(OPERATION, self._name, options, (x, dy), operands, {}, out, stream, sms)
