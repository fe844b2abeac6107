"""The gradients of a convolution: the epilogue's derivative, a transposed convolution, and the filter's gradient."""

from collections.abc import Collection
from typing import Any

import torch

from ...dtypes import dtype_name
from ...ops import OPERATIONS
from ...ops.conv2d.infer import LAYOUTS, axes_of
from ...planning.views import View
from . import steps
from .record import Record
from .splitting import in_pairs


def inputs_read(wanted: Collection[str]) -> Collection[str]:
    return [*["_x"] * ("_w" in wanted), *["_w"] * ("_x" in wanted)]


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    options, x, wanted = record.options, record.shapes["_x"], record.wanted
    order = LAYOUTS[options.layout]
    shown = order[len(order) - len(x.sizes) :]
    image = {0: 1, 1: 1} | dict(zip(shown, x.sizes, strict=True))
    last, packing = max(order), options.packing
    sizes = (
        enumerate((packing.outputs, *packing.size)) if packing else zip(order, record.shapes["_w"].sizes, strict=True)
    )
    filters = {1: 1} | dict(sizes)
    axes = axes_of([image[y] for y in range(1, last)], [filters[y] for y in range(1, last)], options)
    out = image[0], *(axis.out for axis in axes), filters[0] // record.program.sums

    like = next(iter(record.results.values()))[1].new_empty(0, dtype=x.dtype)
    channels = shown.index(last) - len(shown)
    sums, found = steps.over_rows(kernels, record, [out[y] for y in shown], channels, like, bool(wanted & {"_x", "_w"}))
    dy = None if sums is None else sums.movedim(-1, channels)
    padding = tuple(y for axis in axes for y in (axis.padding, axis.padding_after))
    geometry = options.dilation, options.groups, options.layout

    def call(name: str, own: Any, *arrays: Any) -> Any:
        op = OPERATIONS[name.format(len(axes))]
        return kernels._call(op, None, op.options(*own), arrays, None, {}, None, None, record.sms)

    if "_x" in wanted:
        unread = tuple((axis.padded - axis.span) % axis.stride for axis in axes)
        own: Any = options.stride, padding, unread, *geometry, None, None, options.precision
        found["_x"] = call("conv_transpose{}d", own, dy, _filters(record, order))
    if "_w" in wanted:
        own = tuple(axis.taps for axis in axes), options.stride, padding, *geometry, dtype_name(x.dtype), None, None
        found["_w"] = call("conv{}d_filter_grad", own, *in_16_bits(record, record.inputs["_x"], dy))
    return found


def in_16_bits(record: Record, x: Any, dy: Any) -> tuple[Any, ...]:
    """For a filter's gradient. The parts of fp32 are more images of the batch."""
    if x.dtype != torch.float32:
        return x, dy
    batched = x.ndim == len(LAYOUTS[record.options.layout])
    return tuple(y.flatten(0, int(batched)) for y in in_pairs(x, dy, record.options.precision, 0))


def _filters(record: Record, order: tuple[int, ...]) -> Any:
    w, packing = record.inputs["_w"], record.options.packing
    if not packing:
        return w
    view = packing.filters(View.scratch("w", (packing.filter_elements,), (1,), packing.dtype))
    return w.as_strided(view.shape, view.strides).permute(order)
