"""An array as a plan sees it: strides, and an address that each call supplies."""

import itertools
import math
import types
from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import KNOWN_DTYPES

ALIGNMENT = 16  # of TMA's addresses and strides, in bytes
SCRATCH = -1  # the slot of a call's scratch memory
_MAX_TMA_STRIDE = 1 << 40


class Layout(NamedTuple):
    """All that a plan depends on about one argument."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int
    misalignment: int  # the address modulo ALIGNMENT
    readonly: bool = False


class View(NamedTuple):
    name: str
    slot: int  # which of a call's addresses this is relative to
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    misalignment: int

    @staticmethod
    def scratch(name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> "View":
        """An array that `Planner.allocate` is yet to give a place."""
        return View(name, SCRATCH, 0, shape, strides, dtype, 0)

    @property
    def size(self) -> int:
        """Of an element, in bytes."""
        return KNOWN_DTYPES[self.dtype].size

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def permuted(self, *axes: int) -> "View":
        return self._replace(shape=tuple(self.shape[x] for x in axes), strides=tuple(self.strides[x] for x in axes))

    def transposed(self) -> "View":
        return self.permuted(*range(len(self.shape) - 2), -1, -2)

    def unsqueezed(self, axis: int) -> "View":
        """With one more axis, of extent 1. As in torch, a negative `axis` counts from the end of the result."""
        shape, strides, at = self.shape, self.strides, axis % (len(self.shape) + 1)
        return self.reshaped((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        step = start * self.strides[axis] * self.size
        shape = list(self.shape)
        shape[axis] = length
        misalignment = (self.misalignment + step) % ALIGNMENT
        return self._replace(offset=self.offset + step, shape=tuple(shape), misalignment=misalignment)

    def at(self, index: int) -> "View":
        """One place along the first axis, without that axis."""
        return self.narrowed(0, index, 1).reshaped(self.shape[1:], self.strides[1:])

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        """Axes of extent 1 get stride 0, so that a stride only matters where it is used."""
        strides = tuple(0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def aligned(self, alignment: int) -> bool:
        """Whether each row is contiguous and starts on a multiple of `alignment` bytes."""
        rows_start = all(stride >= 0 and stride * self.size % alignment == 0 for stride in self.strides[:-1])
        return rows_start and self.misalignment % alignment == 0 and (self.shape[-1] == 1 or self.strides[-1] == 1)

    def addressable(self) -> bool:
        """Whether TMA can walk this view, whose last axis is the one read contiguously."""
        repeats_a_row = self.shape[-2] > 1 and self.strides[-2] == 0
        in_reach = all(stride < _MAX_TMA_STRIDE // self.size for stride in self.strides)
        return self.aligned(ALIGNMENT) and not repeats_a_row and in_reach

    def reshaped(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        """Other axes over the same memory."""
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def span(self) -> tuple[int, int]:
        """The lowest byte and the one after the highest, from the first element."""
        reach = [(extent - 1) * stride * self.size for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(step for step in reach if step < 0), sum(step for step in reach if step > 0) + self.size

    def overlaps_itself(self) -> bool:
        reach = 0
        axes = [(abs(stride), extent) for stride, extent in zip(self.strides, self.shape, strict=True) if extent > 1]
        for stride, extent in sorted(axes, key=lambda axis: axis[0]):
            if stride <= reach:
                return True
            reach += (extent - 1) * stride
        return False


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(x in (y, 1) for x, y in zip(shape[::-1], target[::-1], strict=False))


def merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of one axis that walks all of these in order, if there is one."""
    axes = [(extent, stride) for extent, stride in zip(shape, strides, strict=True) if extent != 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def share_memory(first: Layout, first_address: int, second: Layout, second_address: int) -> bool:
    """Whether two arrays have a byte in common. NumPy solves this from the addresses, without reading them."""
    import numpy

    def stand_in(layout: Layout, address: int) -> "numpy.ndarray":
        size = KNOWN_DTYPES[layout.dtype].size
        strides = tuple(stride * size for stride in layout.strides)
        interface = {"data": (address, True), "shape": layout.shape, "strides": strides, "typestr": f"<u{size}"}
        return numpy.asarray(types.SimpleNamespace(__array_interface__={**interface, "version": 3}))

    pair = stand_in(first, first_address), stand_in(second, second_address)
    try:
        return numpy.shares_memory(*pair, max_work=10_000)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True
