"""A convolution and its epilogue, as a product with the image's patches written out."""

from collections.abc import Mapping, Sequence

from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.conv2d_arguments import Axis

from .estimate import Array, Estimate, namespace
from .gemm import gemm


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
