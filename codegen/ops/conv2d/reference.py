"""A convolution and its epilogue, as a product with the image's patches written out."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from cutlass_codegen.runtime.epilogue import MAIN
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.conv2d.infer import Axis
from cutlass_codegen.runtime.product.spec import Types

from ...checks.estimate import Array, Estimate, Mismatch, namespace, product, wide
from ...checks.inputs import Values
from ...product.calls import indexed_shapes, types_in
from ...product.reference import Reference, described
from .calls import axes_of

_ELEMENTS_AT_ONCE = 1 << 26


def conv2d(
    x: Array,
    w: Array,
    axes: Sequence[Axis],
    groups: int,
    types: Types,
    operands: Mapping[str, Any],
    indexed: Mapping[str, Sequence[int]] | None = None,
) -> Reference:
    """`x [N, H, W, C]` by `w [K, R, S, C / groups]`, or the same for volumes. Operands have the axes of the output."""
    xp, w, pixels = namespace(x), wide(w), (x.shape[0], *(axis.out for axis in axes))
    shape, flat = (math.prod(pixels), w.shape[0] // types.sums), dict(operands)
    for name, kind in types.formula.plain_arrays:
        if kind == "row" and tuple(operands[name].shape) != shape[:1]:
            flat[name] = xp.broadcast_to(operands[name], pixels).reshape(shape[0])
        elif kind == "element":
            flat[name] = xp.broadcast_to(operands[name], (*pixels, shape[1])).reshape(shape)
    reference, per_image = Reference(types, flat, shape, w, indexed), math.prod(pixels[1:])
    step = max(1, _ELEMENTS_AT_ONCE // max(per_image * max(w.shape[0], x.shape[-1] * math.prod(w.shape[1:-1])), 1))
    for start in range(0, x.shape[0], step):
        sums = _sums(wide(x[start : start + step]), w, axes, groups, types.format)
        reference.add(sums, start * per_image + xp.arange(len(sums.value), device=x.device))
    return reference


def compare(values: Values) -> tuple[Mismatch, str]:
    (x, w), call = values.arrays, values.call
    axes = axes_of(x.shape[1:-1], w.shape[1:-1], *(call.options[key] for key in ("stride", "padding", "dilation")))
    reference = conv2d(x, w, axes, call.options["groups"], types_in(call.spec), values.operands, indexed_shapes(call))
    mismatch, name = reference.worst(values.outputs)
    if name == MAIN:
        pixel = numpy.unravel_index(mismatch.at[0], (x.shape[0], *(axis.out for axis in axes)))
        mismatch = mismatch._replace(at=(*map(int, pixel), mismatch.at[1]))
    return described((mismatch, name))


def _sums(x: Array, w: Array, axes: Sequence[Axis], groups: int, form: Format) -> Estimate:
    """`[pixel, filter]`."""
    a = namespace(x).concatenate([*windows(x, axes, groups)], -1)
    b = w.reshape(groups, w.shape[0] // groups, a.shape[-1]).mT
    return Estimate(*(y.swapaxes(0, 1).reshape(a.shape[1], w.shape[0]) for y in product(a, b, form)))


def windows(x: Array, axes: Sequence[Axis], groups: int) -> Iterator[Array]:
    """What each tap multiplies, as `[group, pixel of the output, channel]`."""
    xp, batch, channels = namespace(x), x.shape[0], x.shape[-1]
    padded = xp.zeros((batch, *(a.padded for a in axes), channels), dtype=x.dtype, device=x.device)
    padded[:, *(slice(a.padding, a.padding + a.size) for a in axes)] = x
    along = (
        [slice(tap * a.dilation, tap * a.dilation + (a.out - 1) * a.stride + 1, a.stride) for tap in range(a.taps)]
        for a in axes
    )
    shape = batch * math.prod(a.out for a in axes), groups, channels // groups
    return (padded[:, *window].reshape(shape).swapaxes(0, 1) for window in itertools.product(*along))
