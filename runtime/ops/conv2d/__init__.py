"""A convolution with a fused epilogue. It runs as a GEMM whose A is the image, or on a direct kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from ...product.schedule import checked_splits
from ..pack_filter import PackedFilter
from . import bind, choose, infer
from .infer import OF_LINES, Options, checked_each, checked_geometry, checked_groups, checked_layout, checked_padding

OPERATION = Operation(
    name="conv2d",
    arrays=("x", "w"),
    options=Options,
    dtypes=ALL_DTYPES,
    infer=infer.infer,
    choose=choose.choose,
    bind=bind.bind,
    repack_advice="Use pack_filter, and channels-last arrays whose channels are 4 or a multiple of 8.",
)


def conv2d(
    self: Caller,
    x: Any,
    w: Any,
    /,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "nhwc",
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
    """The epilogue of `x [N, H, W, C]` convolved with `w [K, R, S, C / groups]`, or with a packed filter."""
    w, packing = (w.data, w.packing) if isinstance(w, PackedFilter) else (w, None)
    options = Options(
        *checked_geometry(2, stride, padding, dilation, groups),
        checked_layout(layout),
        epilogue,
        out_dtype if out_dtype is None else checked_out_dtype(out_dtype),
        precision,
        schedule,
        splits if splits is None else checked_splits(splits),
        packing,
    )
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)


def conv1d(
    self: Caller,
    x: Any,
    w: Any,
    /,
    *,
    stride: int = 1,
    padding: int | str | Sequence[int] = 0,
    dilation: int = 1,
    groups: int = 1,
    layout: str = "nlc",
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
    """`conv2d`, on its kernels, for `x [N, L, C]` and `w [K, S, C / groups]`. `padding` may be `(before, after)`."""
    options = Options(
        (1, checked_each("stride", _alone(stride), 1)[1]),
        checked_padding(padding if isinstance(padding, str) else (0, _alone(padding))),
        (1, checked_each("dilation", _alone(dilation), 1)[1]),
        checked_groups(groups),
        checked_layout(layout, OF_LINES),
        epilogue,
        out_dtype if out_dtype is None else checked_out_dtype(out_dtype),
        precision,
        schedule,
        splits if splits is None else checked_splits(splits),
        None,
    )
    return self._call(OPERATION, self._name, options, (x, w), operands, named, out, stream, sms)


def _alone(value: Any) -> Any:
    """A layer of torch holds each of these as a tuple of one."""
    return value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value
