"""A product in which each row has its own weights, and its epilogue."""

from collections.abc import Callable, Mapping

from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format

from ...checks.estimate import Array, Estimate, Mismatch, namespace, wide, worst
from ...checks.inputs import Values
from ...product.calls import format_of, formula_of
from ...product.reference import gemm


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


def compare(values: Values) -> tuple[Mismatch, str]:
    x, _, ends = values.arrays
    rows = namespace(x).arange(x.shape[0], device=x.device)
    return compare_by_expert(values, (rows[:, None] >= ends).sum(1))


def compare_by_expert(values: Values, experts: Array) -> tuple[Mismatch, str]:
    """`experts` has each row's. One past the last stands for none."""
    (x, w, _), (got,), spec, xp = values.arrays, values.outputs, values.call.spec, namespace(experts)
    experts, dtype = xp.asarray(xp.where(experts < w.shape[0], experts, -1), dtype=xp.int64), spec["dtype"]["out"]
    operands = {name: value if isinstance(value, float) else wide(value) for name, value in values.operands.items()}
    expected = grouped(
        wide(x), lambda e: wide(w[e]), experts, got.shape, formula_of(spec), operands, dtype, format_of(spec)
    )
    mismatch = worst(wide(got), expected, dtype)
    return mismatch, f" of expert {int(experts[mismatch.at[0]])}"
