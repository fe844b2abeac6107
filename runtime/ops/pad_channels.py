"""Copies an image or a filter to one whose channels are padded with zeros."""

import math

from ..core.errors import ArgumentError
from ..dtypes import FLOATS
from ..planning.launch import Launch, Value
from ..planning.plan import AnyKernel, Planner
from ..planning.views import View
from .repack import blocks_for

AXES = 4
_RUN = 4


def padded(channels: int, size: int) -> int:
    """What a gathering loader can copy whole: 4 channels, or a multiple of 16 bytes."""
    return _RUN if 0 < channels <= _RUN else -(-channels * size // 16) * 16 // size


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
    values: dict[str, Value] = {"source": source, "source_type": FLOATS.index(source.dtype)}
    values |= {"target": target, "target_type": FLOATS.index(target.dtype)}
    values |= {"channels": source.shape[-1], "padded": target.shape[-1], "channel_stride": source.strides[-1]}
    for index, axis in enumerate([(1, 0, 0)] * (AXES - len(axes)) + axes):
        values |= dict(zip((f"extent{index}", f"source_stride{index}", f"target_stride{index}"), axis, strict=True))
    kernel = planner.offer(AnyKernel("pad_channels", planner.device.arch))[0]
    planner.launches.append(Launch(kernel, blocks_for(planner, math.ceil(items / kernel.launch.block)), values))
