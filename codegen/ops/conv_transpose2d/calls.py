"""The calls on which it is checked and timed, and their reference: a convolution of the image with zeros put in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.ops.conv2d.infer import Axis
from cutlass_codegen.runtime.product.spec import Types

from ...checks.calls import Call, Case, shape_text
from ...checks.estimate import Array, Mismatch, namespace
from ...checks.inputs import Values
from ...product import calls as products
from ...product.reference import Reference, described
from ..conv2d import calls as forward
from ..conv2d.reference import conv2d


def call(spec: dict[str, Any], shape: dict[str, Any]) -> Call:
    """The shape's image is its input. It is padded by half the filter, and its output by the stride less one."""
    shape = _for_turned(shape) if "turned" in spec else shape
    batch, _, _, channels, filters, size, stride, groups = (shape[key] for key in forward.KEYS)
    dilation, image = spec.get("patch", {}).get("dilation", 1), forward.image_in(shape)
    axes = forward.axes_of(image, size, stride, None, dilation)
    out = (batch, *(x.size * stride + x.span - 1 - 2 * x.padding for x in axes), filters)
    w = (channels, *(x.taps for x in axes), filters // groups)
    arrays = products.inputs(spec | {"layout": {}}, (batch, *image, channels), w, math.prod(w[:-1]) // groups)
    options = {"stride": stride, "padding": tuple(x.padding for x in axes), "dilation": dilation, "groups": groups}
    extents = {"column": out[-1:], "row": out[:-1], "element": out}
    return products.call(spec, dict(zip("xw", arrays, strict=True)), out, extents, **options, output_padding=stride - 1)


def _for_turned(shape: dict[str, Any]) -> dict[str, Any]:
    """The nearest shape that a turned kernel serves."""
    sizes = {"channels": round_up(shape["channels"], 64), "filters": round_up(shape["filters"], 8)}
    return shape | sizes | {"groups": 1, "stride": min(shape["stride"], shape["size"])}


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """A convolution's, and for a kernel that serves any geometry, one with phases that no tap reaches."""
    general = not any(spec.get(key) for key in ("patch", "depthwise", "pointwise"))
    shapes = [*forward.awkward_shapes(spec, sms), dict(zip(forward.KEYS, (2, 5, 4, 16, 24, 2, 3, 1), strict=True))]
    for shape in shapes if general else [x | {"stride": 1} for x in shapes[:-1]]:
        yield Case(shape_text(shape), call(spec, shape))


def transposed(
    x: Array, w: Array, axes: Sequence[Axis], groups: int, types: Types, operands: Mapping[str, Any]
) -> Reference:
    """`axes` are those of the convolution that takes the output to the size of `x`."""
    xp, (inputs, *taps, outputs) = namespace(x), w.shape
    sizes = [axis.padded + axis.span + axis.stride for axis in axes]
    spread = xp.zeros((len(x), *sizes, inputs), dtype=x.dtype, device=x.device)
    pairs = zip(axes, x.shape[1:-1], strict=True)
    spread[:, *(slice(y.span - 1, y.span - 1 + size * y.stride, y.stride) for y, size in pairs)] = x
    window = (slice(y.padding, y.padding + y.size + y.span - 1) for y in axes)
    turned = xp.flip(w, (1, 2, 3)[: len(axes)]).reshape(groups, inputs // groups, *taps, outputs).swapaxes(1, -1)
    plain = [Axis(y.size + y.span - 1, y.taps, 1, y.dilation, 0, 0) for y in axes]
    filters = turned.reshape(groups * outputs, *taps, inputs // groups)
    return conv2d(spread[:, *window], filters, plain, groups, types, operands)


def compare(values: Values) -> tuple[Mismatch, str]:
    (x, w), options = values.arrays, values.call.options
    sizes = values.outputs[0].shape[1:-1], w.shape[1:-1]
    axes = forward.axes_of(*sizes, *(options[key] for key in ("stride", "padding", "dilation")))
    reference = transposed(x, w, axes, options["groups"], products.types_in(values.call.spec), values.operands)
    return described(reference.worst(values.outputs))
