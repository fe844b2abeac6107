"""The gradient of `conv3d`'s filter."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...planning.operation import Caller
from ...product.schedule import checked_splits
from .. import conv2d_filter_grad
from ..conv2d.infer import OF_VOLUMES, checked_each, checked_geometry, checked_layout
from ..conv2d_filter_grad.plan import Options

OPERATION = dataclasses.replace(conv2d_filter_grad.OPERATION, name="conv3d_filter_grad")


def conv3d_filter_grad(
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
    layout: str = "ndhwc",
    out_dtype: object = None,
    schedule: str | None = None,
    splits: int | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: None = None,
) -> Any:
    """That of a filter of this size, if `conv3d` of `x` with the same options has the gradient `dy`."""
    geometry = *checked_geometry(3, stride, padding, dilation, groups), checked_layout(layout, OF_VOLUMES)
    splits = splits if splits is None else checked_splits(splits)
    options = Options(checked_each("size", size, 1, 3), *geometry, out_dtype, schedule, splits)
    return self._call(OPERATION, self._name, options, (x, dy), operands, {}, out, stream, sms)
