"""Lays a convolution's filter out once, as its kernels read it."""

from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import FLOATS, dtype_name
from ...helpers import pad_channels
from ...integers import maximum
from ...planning.call import Call
from ...planning.operation import Caller, DTypeLike, Operation
from ...planning.planner import Outcome, Planner
from ...planning.views import View
from .packing import PackedFilter, Packing, axes_of, by_taps

__all__ = ["OPERATION", "PackedFilter", "Packing", "pack_filter"]


class Options(NamedTuple):
    layout: str
    dtype: DTypeLike


class Checked(NamedTuple):
    w: View  # (filter, row, column, channel)
    packing: Packing
    out: View


def infer(call: Call[Options]) -> Checked:
    w, (layout, dtype) = call.arrays["w"], call.options
    if len(w.shape) != len(order := axes_of(layout)):
        raise ArgumentError(f"w must be an array with {len(order)} axes. A volume's filter takes layout='oidhw'.")
    w, wanted = w.permuted(*order), w.dtype if dtype is None else dtype_name(dtype)
    if wanted not in FLOATS:
        raise ArgumentTypeError(f"a packed filter is fp16, bf16 or fp32, not {wanted}.")
    packing = Packing.like(w._replace(dtype=wanted))
    return Checked(w, packing, call.output((maximum(packing.filter_elements + packing.tap_elements, 1),), wanted))


def bind(planner: Planner, checked: Checked) -> Outcome:
    w, packing, flat = checked
    pad_channels.copy(planner, w, packing.filters(flat, padded=True))
    if packing.tap_elements:
        pad_channels.copy(planner, by_taps(w), packing.taps(flat.narrowed(0, packing.filter_elements, 1)))
    return Outcome(None, planner.sms)


OPERATION = Operation(
    name="pack_filter",
    arrays=("w",),
    options=Options,
    dtypes=FLOATS,
    infer=infer,
    choose=lambda planner, checked: checked,  # it has only a helper kernel
    bind=bind,
    prepares_weights=True,
)


def pack_filter(
    self: Caller,
    w: Any,
    /,
    *,
    layout: str = "oihw",
    dtype: object = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
) -> PackedFilter:
    """Converts and pads a filter once, for any number of calls of `conv2d` or `conv3d`."""
    data = self._call(OPERATION, None, Options(layout, dtype), (w,), None, {}, out, stream, sms)
    return PackedFilter(data, Packing.of(self._describe(w)[0], layout, self._describe(data)[1]))
