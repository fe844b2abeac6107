"""Copies between a caller's strides and strides that a kernel can take."""

import math

from ..core.errors import ArgumentError
from ..dtypes import ALL_DTYPES
from ..planning.launch import Launch, Value
from ..planning.plan import AnyKernel, Planner
from ..planning.views import View, dense_strides, merged_stride

BATCH_AXES = 3
_ROW_ALIGNMENT = 128  # TMA needs 16 bytes, but is quicker when no row of a box straddles two lines
_BLOCK_ELEMENTS = 4096
_BLOCKS_PER_SM = 64


def aligned_rows(planner: Planner, name: str, shape: tuple[int, ...], dtype: str) -> View:
    """Scratch with contiguous, aligned rows, and batch axes that merge into one."""
    size = ALL_DTYPES[dtype].size
    pitch = -(-shape[-1] * size // _ROW_ALIGNMENT) * _ROW_ALIGNMENT // size
    return planner.scratch(name, shape, dense_strides((*shape[:-1], pitch)), dtype).broadcast(shape)


def packed_like(planner: Planner, view: View) -> View:
    planner.repacks.append(view.name)
    return aligned_rows(planner, view.name, view.shape, view.dtype)


def is_rows(view: View, contiguous: bool = False) -> bool:
    """Whether one stride walks all its axes but the last."""
    whole = not contiguous or view.shape[-1] <= 1 or view.strides[-1] == 1
    return whole and merged_stride(view.shape[:-1], view.strides[:-1]) is not None


def as_rows(planner: Planner, view: View, contiguous: bool = False) -> View:
    """`[rows, columns]`, by a copy if need be."""
    if view.elements and not is_rows(view, contiguous):
        source = view if contiguous or view.strides[-1] else view.narrowed(-1, 0, 1)
        copy(planner, source, target := packed_like(planner, source))
        view = target.broadcast(view.shape)
    shape, stride = (math.prod(view.shape[:-1]), view.shape[-1]), merged_stride(view.shape[:-1], view.strides[:-1])
    return view._replace(shape=shape, strides=(stride or 0, view.strides[-1])).broadcast(shape)


def packed_copy(planner: Planner, view: View) -> View:
    """Copies an input into scratch. A matrix that every batch shares is copied once."""
    shared = not any(view.strides[:-2])
    source = view._replace(shape=view.shape[-2:], strides=view.strides[-2:]) if shared else view
    target = packed_like(planner, source)
    copy(planner, source, target)
    return target.broadcast(view.shape)


def copy(planner: Planner, source: View, target: View) -> None:
    axes = _axes(source, target)
    if len(axes) > 2 + BATCH_AXES:
        axis = min((axis for axis, extent in enumerate(source.shape) if extent > 1), key=source.shape.__getitem__)
        for index in range(source.shape[axis]):
            copy(planner, source.narrowed(axis, index, 1), target.narrowed(axis, index, 1))
        return
    axes = [(1, 0, 0)] * (2 + BATCH_AXES - len(axes)) + axes
    if max(extent for extent, _, _ in axes) >= 2**31:
        raise ArgumentError(f"{source.name} has an axis of 2^31 elements or more.")
    values: dict[str, Value] = {"element_bytes": source.size, "source": source, "target": target}
    for name, (extent, read, write) in zip(("batch0", "batch1", "batch2", "row", "column"), axes, strict=True):
        values |= {f"{name}_extent": extent, f"source_{name}_stride": read, f"target_{name}_stride": write}
    blocks = blocks_for(planner, math.ceil(1.25 * source.elements / _BLOCK_ELEMENTS))
    kernel = planner.offer(AnyKernel("repack", planner.device.arch))[0]
    planner.launches.append(Launch(kernel, blocks, values))


def blocks_for(planner: Planner, wanted: int) -> int:
    """For a kernel whose blocks loop over its work. Under an SM limit, each SM gets one."""
    return min(wanted, planner.sms * (_BLOCKS_PER_SM if planner.sms == planner.device.sms else 1))


def _axes(source: View, target: View) -> list[tuple[int, int, int]]:
    """(extent, source stride, target stride). The target's densest axis is last, and the source's next to it."""
    axes = [axis for axis in zip(source.shape, source.strides, target.strides, strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: -abs(axis[2]))
    merged: list[tuple[int, int, int]] = []
    for extent, read, write in axes[:-1]:
        if merged and merged[-1][1:] == (extent * read, extent * write) and merged[-1][0] * extent < 2**31:
            extent *= merged.pop()[0]
        merged.append((extent, read, write))
    merged.sort(key=lambda axis: -abs(axis[1]) or -math.inf)
    return merged + axes[-1:]
