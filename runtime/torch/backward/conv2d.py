"""The gradients of a convolution: the epilogue's derivative, a transposed convolution, and the filter's gradient."""

from collections.abc import Collection
from typing import Any

from ...ops import conv2d_filter_grad, conv_transpose2d
from ...ops.conv2d.infer import LAYOUTS, axis_of
from ...planning.views import View
from . import steps
from .record import Record

NEEDS_16_BITS: tuple[str, ...] = ("_w",)


def inputs_read(wanted: Collection[str]) -> Collection[str]:
    return [*["_x"] * ("_w" in wanted), *["_w"] * ("_x" in wanted)]


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    options, x, wanted = record.options, record.shapes["_x"], record.wanted
    order = LAYOUTS[options.layout]
    shown = order[len(order) - len(x.sizes) :]
    image = {0: 1, 1: 1} | dict(zip(shown, x.sizes, strict=True))
    sizes = enumerate(options.packing[:4]) if options.packing else zip(order, record.shapes["_w"].sizes, strict=True)
    filters = {1: 1} | dict(sizes)
    height, width = axes = [axis_of(index, image[1 + index], filters[1 + index], options) for index in range(2)]
    out = image[0], height.out, width.out, filters[0] // record.program.sums

    like, channels = next(iter(record.results.values()))[1].new_empty(0, dtype=x.dtype), shown.index(3) - len(shown)
    sums, found = steps.over_rows(kernels, record, [out[y] for y in shown], channels, like, bool(wanted & {"_x", "_w"}))
    dy = None if sums is None else sums.movedim(-1, channels)
    padding = (height.padding, height.padding_after, width.padding, width.padding_after)
    geometry = options.dilation, options.groups, options.layout

    def call(op: Any, own: Any, *arrays: Any) -> Any:
        return kernels._call(op.OPERATION, None, op.Options(*own), arrays, None, {}, None, None, record.sms)

    if "_x" in wanted:
        unread = tuple((axis.padded - axis.span) % axis.stride for axis in axes)
        own = options.stride, padding, unread, *geometry, None, None, options.precision
        found["_x"] = call(conv_transpose2d, own, dy, _filters(record, order))
    if "_w" in wanted:
        own = (height.taps, width.taps), options.stride, padding, *geometry, None, None, None
        found["_w"] = call(conv2d_filter_grad, own, record.inputs["_x"], dy)
    return found


def _filters(record: Record, order: tuple[int, ...]) -> Any:
    w, packing = record.inputs["_w"], record.options.packing
    if not packing:
        return w
    view = packing.filters(View.scratch("w", (packing.filter_elements,), (1,), packing.dtype))
    return w.as_strided(view.shape, view.strides).permute(order)
