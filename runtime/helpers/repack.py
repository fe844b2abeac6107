"""Copies between a caller's strides and strides that a kernel can take."""

import math
from typing import NamedTuple

from ..core.errors import ArgumentError
from ..dtypes import KNOWN_DTYPES
from ..integers import ceil_div, round_up
from ..planning.arguments import Bytes, Int32, Int64, OutputBytes, named
from ..planning.planner import Planner
from ..planning.views import View, dense_strides, merged_stride

_AXES = 5
_ROW_ALIGNMENT = 128  # TMA needs 16 bytes, but is quicker when no row of a box straddles two lines
_BLOCK_ELEMENTS = 4096


class Extents(NamedTuple):
    element_bytes: Int32
    row_extent: Int32
    column_extent: Int32
    batch0_extent: Int32
    batch1_extent: Int32
    batch2_extent: Int32


class Source(NamedTuple):
    source: Bytes


class Target(NamedTuple):
    target: OutputBytes


class Strides(NamedTuple):
    """Of the source or of the target, in elements."""

    row_stride: Int64
    column_stride: Int64
    batch0_stride: Int64
    batch1_stride: Int64
    batch2_stride: Int64


def aligned_rows(name: str, shape: tuple[int, ...], dtype: str) -> View:
    """Scratch, not yet allocated, with contiguous and aligned rows, and batch axes that merge into one."""
    pitch = round_up(shape[-1], _ROW_ALIGNMENT // KNOWN_DTYPES[dtype].size)
    return View.scratch(name, shape, dense_strides((*shape[:-1], pitch)), dtype).broadcast(shape)


def packed_like(planner: Planner, view: View) -> View:
    """Room for a copy of one of the caller's arrays."""
    planner.repacks.append(view.name)
    return planner.allocate(aligned_rows(view.name, view.shape, view.dtype))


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
    if source.size == 8:  # the kernel moves words of up to 4 bytes
        source, target = (
            x._replace(shape=(*x.shape, 2), strides=(*(2 * step for step in x.strides), 1), dtype="int32")
            for x in (source, target)
        )
    axes = _axes(source, target)
    if len(axes) > _AXES:  # the shortest axis is walked here, a launch at a time
        axis = min((axis for axis, extent in enumerate(source.shape) if extent > 1), key=source.shape.__getitem__)
        for index in range(source.shape[axis]):
            copy(planner, source.narrowed(axis, index, 1), target.narrowed(axis, index, 1))
        return
    if any(extent >= 2**31 for extent, _, _ in axes):
        raise ArgumentError(f"{source.name} has an axis of 2^31 elements or more.")
    axes = [(1, 0, 0)] * (_AXES - len(axes)) + axes
    extents, reads, writes = zip(*axes[-2:], *axes[:-2], strict=True)
    planner.launch(
        planner.helper("repack"),
        planner.looping_blocks(ceil_div(5 * source.elements, 4 * _BLOCK_ELEMENTS)),  # a quarter more, for ragged edges
        named(Extents(source.size, *extents)),
        named(Source(source)) | named(Strides(*reads), "source"),
        named(Target(target)) | named(Strides(*writes), "target"),
    )


def _axes(source: View, target: View) -> list[tuple[int, int, int]]:
    """(extent, source stride, target stride). The target's densest axis is last, and the source's next to it."""
    axes = [axis for axis in zip(source.shape, source.strides, target.strides, strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: -abs(axis[2]))
    merged: list[tuple[int, int, int]] = []
    for extent, read, write in axes[:-1]:
        if merged and merged[-1][1:] == (extent * read, extent * write) and merged[-1][0] * extent < 2**31:
            extent *= merged.pop()[0]
        merged.append((extent, read, write))
    repeated = [axis for axis in merged if not axis[1]]
    return repeated + sorted((axis for axis in merged if axis[1]), key=lambda axis: -abs(axis[1])) + axes[-1:]
