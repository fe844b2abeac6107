"""The gradients of a transposed convolution, which are a plain one's with the image and the output exchanged."""

from typing import Any

from ...ops.conv2d.infer import LAYOUTS
from . import conv2d, steps
from .record import Record

NEEDS_16_BITS, inputs_read = conv2d.NEEDS_16_BITS, conv2d.inputs_read


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    options, x, wanted, order = record.options, record.shapes["_x"], record.wanted, LAYOUTS[record.options.layout]
    arrived, channels = next(iter(record.results.values()))[1], order.index(3) - 4
    like = arrived.new_empty(0, dtype=x.dtype)
    sums, found = steps.over_rows(kernels, record, arrived.shape, channels, like, bool(wanted & {"_x", "_w"}))
    dy = None if sums is None else sums.movedim(-1, channels)
    geometry = {key: getattr(options, key) for key in ("stride", "dilation", "groups", "layout")}
    geometry |= {"padding": (options.padding[:2], options.padding[2:]), "sms": record.sms}
    if "_x" in wanted:
        found["_x"] = kernels.conv2d(dy, record.inputs["_w"], precision=options.precision, **geometry)
    if "_w" in wanted:
        size = [record.shapes["_w"].sizes[order.index(axis)] for axis in (1, 2)]
        found["_w"] = kernels.conv2d_filter_grad(dy, record.inputs["_x"], size, **geometry)
    return found
