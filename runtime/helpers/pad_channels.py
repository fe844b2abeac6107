"""Copies an image or a filter to one whose channels are padded with zeros."""

from typing import Annotated, NamedTuple

from ..core.errors import ArgumentError
from ..dtypes import FLOATS
from ..integers import ceil_div, round_up
from ..planning.arguments import Bytes, Int32, Int64, Named, OutputBytes, named
from ..planning.planner import Planner
from ..planning.views import View

AXES = 4
_RUN = 4


class Copy(NamedTuple):
    """The types are indices into `FLOATS`."""

    source: Bytes
    source_type: Int32
    target: OutputBytes
    target_type: Int32


class Channels(NamedTuple):
    channels: Int32
    padded: Int32
    channel_stride: Int64


class OuterAxis(NamedTuple):
    extent: Annotated[Int32, Named("extent{}")]
    source_stride: Annotated[Int64, Named("source_stride{}")]
    target_stride: Annotated[Int64, Named("target_stride{}")]


def padded(channels: int, size: int) -> int:
    """What a gathering loader can copy whole: 4 channels, or a multiple of 16 bytes."""
    return _RUN if 0 < channels <= _RUN else round_up(channels, 16 // size)


def copy(planner: Planner, source: View, target: View) -> None:
    """The views differ only in their last axis. The target's is contiguous, in whole runs of 4."""
    if not target.elements:
        return
    if (items := target.elements // _RUN) >= 2**31:
        raise ArgumentError(f"{source.name} needs its channels padded, and is too large for that: the limit is 2^33.")
    axes: list[tuple[int, int, int]] = []
    for extent, read, write in zip(source.shape[:-1], source.strides, target.strides, strict=False):
        if extent > 1:
            merges = axes and axes[-1][1:] == (extent * read, extent * write)
            axes.append((extent * axes.pop()[0] if merges else extent, read, write))
    if len(axes) > AXES:  # the shortest axis is walked here, a launch at a time
        axis = min((axis for axis, extent in enumerate(source.shape[:-1]) if extent > 1), key=source.shape.__getitem__)
        for index in range(source.shape[axis]):
            copy(planner, source.narrowed(axis, index, 1), target.narrowed(axis, index, 1))
        return
    axes = [(1, 0, 0)] * (AXES - len(axes)) + axes
    kernel = planner.helper("pad_channels")
    planner.launch(
        kernel,
        planner.looping_blocks(ceil_div(items, kernel.launch.block)),
        named(Copy(source, FLOATS.index(source.dtype), target, FLOATS.index(target.dtype))),
        named(Channels(source.shape[-1], target.shape[-1], source.strides[-1])),
        *(named(OuterAxis(*axis), str(index)) for index, axis in enumerate(axes)),
    )
