"""A transposed convolution's filter, where `sm90/turned_conv_mainloop.cuh` can read it with no copy."""

from typing import NamedTuple

from ...planning.arguments import Int32, Values, named
from ...planning.views import View

TURNED = "a channels-last filter in one group, from a multiple of 64 channels to one of 8, whose taps reach every pixel"


class TapSteps(NamedTuple):
    first_tap: Int32
    plane_taps: Int32
    row_taps: Int32
    column_taps: Int32


class Turned(NamedTuple):
    """One phase's filters."""

    matrices: View  # [tap, output, input], from the phase's lowest tap to its highest
    steps: tuple[int, ...]  # in those, along each of the phase's axes

    @staticmethod
    def of(filters: View) -> "Turned | None":
        """`filters` are `[output, *taps, input]`, whose taps go backwards."""
        (outputs, *taps, inputs), (step, *strides, pitch) = filters.shape, filters.strides
        if filters.size != 2 or step != 1 or not inputs or inputs % 64 or any(x > 0 or x % outputs for x in strides):
            return None
        steps = tuple(x // outputs for x in strides)
        count = 1 - sum((extent - 1) * x for extent, x in zip(taps, steps, strict=True))
        matrices = filters.reshaped((count, inputs, outputs), (outputs, pitch, 1)).narrowed(0, 1 - count, count)
        matrices = matrices.broadcast(matrices.shape)
        return Turned(matrices.transposed(), steps) if matrices.addressable() and count < 2**31 else None

    def values(self) -> Values:
        plane, row, column = (0, *self.steps)[-3:]
        return named(TapSteps(self.matrices.shape[0] - 1, plane, row, column))
