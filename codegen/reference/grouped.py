"""A product in which each row has its own weights, and its epilogue."""

from collections.abc import Callable, Mapping

from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format

from .estimate import Array, Estimate, namespace
from .gemm import gemm


def grouped(
    x: Array,
    weights: Callable[[int], Array],
    groups: Array,
    shape: tuple[int, int],
    epilogue: Epilogue,
    operands: Mapping[str, Array],
    dtype: str,
    form: Format,
) -> Estimate:
    """Row `i` of `x` is multiplied by `weights(groups[i])`, and gives zeros if that is negative. All are float64."""
    xp = namespace(x)
    value, error = (xp.zeros(shape, dtype=x.dtype, device=x.device) for _ in range(2))
    for group in {*xp.unique(groups).tolist()} - {-1}:
        rows, own = groups == group, dict(operands)
        for name, kind in epilogue.operands:
            if kind in ("row", "element"):
                own[name] = operands[name][rows]
            elif "group" in kind:
                own[name] = operands[name][group]
        value[rows], error[rows] = gemm(x[rows], weights(group), epilogue, own, dtype, form)
    return Estimate(value, error + 1e-300)
