"""Compares a GEMM's result with float64, a few rows at a time so that the reference fits in memory."""

import math

from ...checks.estimate import Mismatch, wide, worst
from ...checks.inputs import Values
from ...product.calls import format_of, formula_of
from ...product.reference import gemm

_ELEMENTS_AT_ONCE = 1 << 25


def compare(values: Values) -> tuple[Mismatch, str]:
    (a, b), (got,), spec = values.arrays, values.outputs, values.call.spec
    formula, dtype, b = formula_of(spec), spec["dtype"]["out"], wide(b)
    step, found = max(1, _ELEMENTS_AT_ONCE // (math.prod(got.shape[:-2]) * b.shape[-1])), []
    for start in range(0, got.shape[-2], step):
        rows, operands = slice(start, start + step), dict(values.operands)
        for name, kind in formula.operands:
            if kind != "scalar":
                x = operands[name]
                operands[name] = wide(x[rows] if kind == "row" else x[..., rows, :] if kind == "element" else x)
        expected = gemm(wide(a[..., rows, :]), b, formula, operands, dtype, format_of(spec))
        found.append(worst(wide(got[..., rows, :]), expected, dtype).moved(-2, start))
    mismatch = max(found, key=lambda x: x.ratio)
    if "tile" not in spec:
        return mismatch, ""
    tile = [mismatch.at[-2] // spec["tile"][0], mismatch.at[-1] * (1 + formula.gated) // spec["tile"][1]]
    return mismatch, f" in tile {tile}"
