"""Lays a convolution's filter out once, as its kernels read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import ALL_DTYPES, FLOATS, dtype_name
from ..planning.launch import HostScalar
from ..planning.plan import Planner, Report
from ..planning.views import ALIGNMENT, View
from . import pad_channels

ARRAYS = ("w",)
OUTPUTS = ("out",)
DTYPES = FLOATS
REPACK_ADVICE = ""  # it is the copy

_LINE = 64  # elements


class Packing(NamedTuple):
    """A row for each filter. Filters of one channel follow again, with a row for each tap, for a depthwise kernel."""

    outputs: int
    height: int
    width: int
    channels: int
    dtype: str

    @staticmethod
    def of(shape: Sequence[int], layout: object, dtype: str) -> "Packing":
        return Packing._make((*(shape[axis] for axis in _order(layout)), dtype))

    @property
    def padded_channels(self) -> int:
        return pad_channels.padded(self.channels, ALL_DTYPES[self.dtype].size)

    @property
    def depth(self) -> int:
        """Of the product."""
        return self.height * self.width * self.padded_channels

    @property
    def filter_elements(self) -> int:
        return self.outputs * self._pitch

    @property
    def tap_elements(self) -> int:
        return self.height * self.width * -(-self.outputs // 8) * 8 * (self.channels == 1)

    @property
    def _pitch(self) -> int:
        return -(-self.depth // _LINE) * _LINE

    def filters(self, flat: View, padded: bool = False) -> View:
        if flat.strides != (1,) or flat.misalignment % ALIGNMENT or flat.elements < self.filter_elements:
            raise ArgumentError(f"{flat.name} must be contiguous, start on 16 bytes, and hold the packed filter.")
        channels = self.padded_channels
        shape = (self.outputs, self.height, self.width, channels if padded else self.channels)
        return flat._replace(shape=shape, strides=(self._pitch, self.width * channels, channels, 1))

    def taps(self, flat: View) -> View:
        """`flat` starts where the taps do."""
        pitch = -(-self.outputs // 8) * 8
        return flat._replace(shape=(self.height, self.width, pitch), strides=(self.width * pitch, pitch, 1))


@dataclass(frozen=True)
class PackedFilter:
    """Made by `Library.pack_filter`. It is never written again, so any number of calls and threads may share it."""

    data: Any  # a flat array on the device, whose layout may change between releases
    packing: Packing


def by_taps(filters: View) -> View:
    """Filters of one channel, as (row, column, filter)."""
    return filters._replace(shape=filters.shape[:3], strides=filters.strides[:3]).permuted(1, 2, 0)


def plan(
    planner: Planner, names: Sequence[str], name: None, layout: object, dtype: object
) -> tuple[Report, Sequence[View]]:
    (w,) = planner.inputs
    if isinstance(w, HostScalar) or len(w.shape) != 4:
        raise ArgumentError("w must be an array with 4 axes.")
    w, wanted = w.permuted(*_order(layout)), w.dtype if dtype is None else dtype_name(dtype)
    if wanted not in FLOATS:
        raise ArgumentTypeError(f"a packed filter is fp16, bf16 or fp32, not {wanted}.")
    packing = Packing.of(w.shape, "ohwi", wanted)
    flat = planner.output((max(packing.filter_elements + packing.tap_elements, 1),), wanted)
    pad_channels.copy(planner, w, packing.filters(flat, padded=True))
    if packing.tap_elements:
        pad_channels.copy(planner, by_taps(w), packing.taps(flat.narrowed(0, packing.filter_elements, 1)))
    return Report(None, None, planner.sms, 0, (), 0.0), ()


def _order(layout: object) -> tuple[int, ...]:
    if not isinstance(layout, str) or sorted(layout) != sorted("ohwi"):
        raise ArgumentError(f"layout must be an order of the letters o, i, h and w, such as 'oihw', not {layout!r}.")
    return tuple(map(layout.index, "ohwi"))
