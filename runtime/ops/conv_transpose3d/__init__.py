"""A transposed convolution of volumes, which is also the gradient of `conv3d`'s."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...planning.operation import Caller
from .. import conv_transpose2d
from ..conv2d.infer import OF_VOLUMES, checked_layout
from ..conv_transpose2d import checked_options

OPERATION = dataclasses.replace(conv_transpose2d.OPERATION, name="conv_transpose3d")


def conv_transpose3d(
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
    layout: str = "ndhwc",
    epilogue: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """The epilogue of `x [N, D, H, W, K]` spread by `w [K, T, R, S, C / groups]`, which gives C channels."""
    geometry = stride, padding, output_padding, dilation, groups
    options = checked_options(3, *geometry, checked_layout(layout, OF_VOLUMES), epilogue, out_dtype, precision)
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)
