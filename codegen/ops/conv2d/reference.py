"""A convolution and its epilogue, as a product with the image's patches written out."""

import math
from collections.abc import Mapping, Sequence

from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.conv2d.infer import Axis

from ...checks.estimate import Array, Estimate, Mismatch, namespace, wide, worst
from ...checks.inputs import Values
from ...product.calls import format_of, formula_of
from ...product.reference import gemm
from .calls import axes_of

_ELEMENTS_AT_ONCE = 1 << 26


def conv2d(
    x: Array,
    w: Array,
    axes: Sequence[Axis],
    groups: int,
    epilogue: Epilogue,
    operands: Mapping[str, Array],
    dtype: str,
    form: Format | None = None,
) -> Estimate:
    """`x [N, H, W, C]` by `w [K, R, S, C / groups]`, in float64. The operands have the axes of the output."""
    xp, (height, width), (batch, _, _, channels) = namespace(x), axes, x.shape
    padded = xp.zeros((batch, height.padded, width.padded, channels), dtype=x.dtype, device=x.device)
    padded[:, height.padding : height.padding + height.size, width.padding : width.padding + width.size] = x
    rows, columns = (
        [slice(tap * a.dilation, tap * a.dilation + (a.out - 1) * a.stride + 1, a.stride) for tap in range(a.taps)]
        for a in axes
    )
    pixels = (batch, height.out, width.out)
    count, filters = batch * height.out * width.out, w.shape[0] // (1 + epilogue.gated)

    def by_groups(array: Array) -> Array:
        return array.reshape(count, groups, array.shape[-1] // groups).swapaxes(0, 1)

    a = xp.concatenate([by_groups(padded[:, row, column]) for row in rows for column in columns], -1)
    b = w.reshape(groups, w.shape[0] // groups, a.shape[-1]).mT
    spread = dict(operands)
    for name, kind in epilogue.operands:
        if kind == "column":
            spread[name] = operands[name].reshape(groups, -1)
        elif kind == "row":
            spread[name] = xp.broadcast_to(operands[name], pixels).reshape(count)
        elif kind == "element":
            spread[name] = by_groups(xp.broadcast_to(operands[name], (*pixels, filters)))
    return Estimate(*(y.swapaxes(0, 1).reshape(*pixels, filters) for y in gemm(a, b, epilogue, spread, dtype, form)))


def compare(values: Values) -> tuple[Mismatch, str]:
    """It takes a few images at a time, so that their patches fit in memory."""
    (x, w), (got,), spec, options = values.arrays, values.outputs, values.call.spec, values.call.options
    formula, dtype, axes = formula_of(spec), spec["dtype"]["out"], axes_of(x.shape[1:3], w.shape[1], options["stride"])
    per_image = math.prod(got.shape[1:3]) * max(w.shape[0], x.shape[3] * w.shape[1] * w.shape[2])
    step, found = max(1, _ELEMENTS_AT_ONCE // per_image), []
    for start in range(0, x.shape[0], step):
        images, operands = slice(start, start + step), dict(values.operands)
        for name, kind in formula.operands:
            if kind != "scalar":
                operands[name] = wide(operands[name][images] if kind in ("row", "element") else operands[name])
        expected = conv2d(wide(x[images]), wide(w), axes, options["groups"], formula, operands, dtype, format_of(spec))
        found.append(worst(wide(got[images]), expected, dtype).moved(0, start))
    return max(found, key=lambda mismatch: mismatch.ratio), ""
