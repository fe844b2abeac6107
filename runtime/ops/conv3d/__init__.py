"""A convolution of volumes. It is planned as one of images is, and always runs as a GEMM."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...planning.operation import Caller
from ...product.infer import checked_out_dtype
from ...product.schedule import checked_splits
from .. import conv2d
from ..conv2d.infer import OF_VOLUMES, Options, checked_geometry, checked_layout
from ..pack_filter import PackedFilter

OPERATION = dataclasses.replace(conv2d.OPERATION, name="conv3d")


def conv3d(
    self: Caller,
    x: Any,
    w: Any,
    /,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "ndhwc",
    epilogue: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    schedule: str | None = None,
    splits: int | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """The epilogue of `x [N, D, H, W, C]` convolved with `w [K, T, R, S, C / groups]`, or with a packed filter."""
    w, packing = (w.data, w.packing) if isinstance(w, PackedFilter) else (w, None)
    geometry = *checked_geometry(3, stride, padding, dilation, groups), checked_layout(layout, OF_VOLUMES)
    out_dtype, splits = checked_out_dtype(out_dtype), splits if splits is None else checked_splits(splits)
    options = Options(*geometry, epilogue, out_dtype, precision, schedule, splits, packing)
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)
