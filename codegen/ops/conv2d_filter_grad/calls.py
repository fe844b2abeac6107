"""The calls on which it is checked and timed, and their reference."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.conv2d.infer import Axis

from ...checks.calls import Array as Described
from ...checks.calls import Call, Case, shape_text
from ...checks.estimate import Array, Estimate, Mismatch, namespace, product, rounded, wide, worst
from ...checks.inputs import Values
from ...product import calls as products
from ..conv2d import calls as forward
from ..conv2d.reference import windows


def call(spec: dict[str, Any], shape: dict[str, Any]) -> Call:
    plain = forward.call(spec, shape)
    (x, w), out = plain.arrays.values(), plain.outputs["out"]
    x, dy = products.inputs(spec | {"layout": {}}, x.shape, out.shape, math.prod(out.shape[:-1]))
    return Call(
        spec, {"x": x, "dy": dy}, {}, {"out": Described(w.shape, out.dtype)}, plain.options | {"size": w.shape[1:-1]}
    )


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; thin; each way of loading, with groups; few tiles with a long K; and more tiles than SMs."""
    (m, n, _), side = spec["tile"], math.isqrt(sms) + 1
    for sizes in (
        (1, 2, 3, 1, 2, 3, 1, 1),
        (2, 23, 19, 3, m + 2, 7, 2, 1),
        (3, 10, 13, 72, m + 16, 1, 1, 1),
        (2, 15, 12, 3 * 64, 3 * 24, 2, 2, 3),
        (2, 9, 8, 3 * 16, 3 * 8, 3, 1, 3),
        (9, 21, 20, 64, 16, 3, 1, 1),
        (2, 7, 9, side * n // 4, side * m - 8, 3, 1, 1),
    ):
        shape = dict(zip(forward.KEYS, sizes, strict=True))
        yield Case(shape_text(shape), call(spec, shape))


def sums(x: Array, dy: Array, axes: Sequence[Axis], groups: int, form: Format) -> Estimate:
    """`[K, R, S, C / groups]`, a tap at a time so that it fits in memory."""
    xp = namespace(x)
    left = xp.moveaxis(wide(dy).reshape(math.prod(dy.shape[:-1]), groups, dy.shape[-1] // groups), 0, 2)
    taps = [product(left, tap, form) for tap in windows(wide(x), axes, groups)]
    shape = (dy.shape[-1], *(axis.taps for axis in axes), x.shape[-1] // groups)
    return Estimate(*(xp.concatenate(parts, -1).reshape(shape) for parts in zip(*taps, strict=True)))


def compare(values: Values) -> tuple[Mismatch, str]:
    (x, dy), options, types = values.arrays, values.call.options, products.types_in(values.call.spec)
    axes = forward.axes_of(x.shape[1:-1], *(options[key] for key in ("size", "stride", "padding", "dilation")))
    expected = rounded(sums(x, dy, axes, options["groups"], types.format), types.out)
    return worst(wide(values.outputs[0]), expected, types.out), ""
