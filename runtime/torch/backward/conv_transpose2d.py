"""The gradients of a transposed convolution, which are a plain one's with the image and the output exchanged."""

from typing import Any

from ...ops.conv2d.infer import LAYOUTS
from . import conv2d, steps
from .record import Record

inputs_read = conv2d.inputs_read


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    options, x, wanted, order = record.options, record.shapes["_x"], record.wanted, LAYOUTS[record.options.layout]
    arrived, channels = next(iter(record.results.values()))[1], order.index(max(order)) - len(order)
    like = arrived.new_empty(0, dtype=x.dtype)
    sums, found = steps.over_rows(kernels, record, arrived.shape, channels, like, bool(wanted & {"_x", "_w"}))
    dy = None if sums is None else sums.movedim(-1, channels)
    geometry = {key: getattr(options, key) for key in ("stride", "dilation", "groups", "layout")}
    geometry |= {"padding": [*zip(options.padding[::2], options.padding[1::2], strict=True)], "sms": record.sms}
    plain = f"conv{len(options.stride)}d"
    if "_x" in wanted:
        found["_x"] = getattr(kernels, plain)(dy, record.inputs["_w"], precision=options.precision, **geometry)
    if "_w" in wanted:
        size = [record.shapes["_w"].sizes[order.index(axis)] for axis in range(1, max(order))]
        arrays = conv2d.in_16_bits(record, dy, record.inputs["_x"])
        found["_w"] = getattr(kernels, f"{plain}_filter_grad")(*arrays, size, out_dtype=x.dtype, **geometry)
    return found
