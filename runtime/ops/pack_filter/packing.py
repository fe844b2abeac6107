"""How a packed filter lies in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import ArgumentError
from ...dtypes import ALL_DTYPES, FLOATS
from ...helpers import pad_channels
from ...integers import ceil_div, round_up
from ...planning.views import ALIGNMENT, View, dense_strides

_LINE = 64  # elements


class Packing(NamedTuple):
    """A row for each filter. Filters of one channel follow again, with a row for each tap, for a depthwise kernel."""

    outputs: int
    height: int
    width: int
    channels: int
    dtype: str
    planes: int | None = None  # of a volume's filter

    @staticmethod
    def of(shape: Sequence[int], layout: object, dtype: str) -> "Packing":
        outputs, *planes, height, width, channels = (shape[axis] for axis in axes_of(layout))
        return Packing(outputs, height, width, channels, dtype, *planes)

    @staticmethod
    def like(filters: View) -> "Packing":
        """For channels-last filters."""
        return Packing.of(filters.shape, "ohwi" if len(filters.shape) == 4 else "odhwi", filters.dtype)

    def as_integers(self) -> list[int]:
        """For a custom op of torch."""
        return [self.outputs, self.height, self.width, self.channels, FLOATS.index(self.dtype), *self.size[:-2]]

    @staticmethod
    def from_integers(integers: Sequence[int]) -> "Packing":
        return Packing(integers[0], integers[1], integers[2], integers[3], FLOATS[integers[4]], *integers[5:])

    @property
    def size(self) -> tuple[int, ...]:
        return (self.height, self.width) if self.planes is None else (self.planes, self.height, self.width)

    @property
    def padded_channels(self) -> int:
        return pad_channels.padded(self.channels, ALL_DTYPES[self.dtype].size)

    @property
    def depth(self) -> int:
        """Of the product."""
        return math.prod(self.size) * self.padded_channels

    @property
    def filter_elements(self) -> int:
        return self.outputs * self._pitch

    @property
    def tap_elements(self) -> int:
        direct = self.planes is None and self.channels == 1
        return self.height * self.width * ceil_div(self.outputs, 8) * 8 if direct else 0

    @property
    def _pitch(self) -> int:
        return round_up(self.depth, _LINE)

    def filters(self, flat: View, padded: bool = False) -> View:
        if flat.strides != (1,) or flat.misalignment % ALIGNMENT or flat.elements < self.filter_elements:
            raise ArgumentError(f"{flat.name} must be contiguous, start on 16 bytes, and hold the packed filter.")
        shape = (self.outputs, *self.size, self.padded_channels if padded else self.channels)
        return flat.reshaped(shape, (self._pitch, *dense_strides((*self.size, self.padded_channels))))

    def taps(self, flat: View) -> View:
        """`flat` starts where the taps do."""
        pitch = round_up(self.outputs, 8)
        return flat._replace(shape=(self.height, self.width, pitch), strides=(self.width * pitch, pitch, 1))


@dataclass(frozen=True)
class PackedFilter:
    """Made by `Library.pack_filter`. It is never written again, so any number of calls and threads may share it."""

    data: Any  # a flat array on the device, whose layout may change between releases
    packing: Packing


def by_taps(filters: View) -> View:
    """Filters of one channel, as (row, column, filter)."""
    return filters._replace(shape=filters.shape[:3], strides=filters.strides[:3]).permuted(1, 2, 0)


def axes_of(layout: object) -> tuple[int, ...]:
    if not isinstance(layout, str) or sorted(layout) not in (sorted("ohwi"), sorted("odhwi")):
        raise ArgumentError(
            f"layout must be an order of the letters o, i, h and w, and d for a volume, such as 'oihw', not {layout!r}."
        )
    return tuple([layout.index(letter) for letter in "odhwi" if letter in layout])
