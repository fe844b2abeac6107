"""A product and its epilogue."""

from collections.abc import Mapping

import numpy

from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format

from ..checks.estimate import Array, Estimate, product, rounded
from ..language.evaluate import Evaluator, constant


def gemm(
    a: Array, b: Array, epilogue: Epilogue, operands: Mapping[str, Array], out_dtype: str, form: Format | None = None
) -> Estimate:
    """All arrays are float64. The error is what rounding can explain, element by element."""
    leaves = {"acc": product(a, b, form)}
    if form and form.integer and (out_dtype, epilogue.text) != ("int32", "acc"):  # the sum becomes fp32
        leaves["acc"] = rounded(leaves["acc"], "fp32")
    if epilogue.gated:
        halves = {"gate": slice(b.shape[-1] // 2), "up": slice(b.shape[-1] // 2, None)}
        leaves = {name: Estimate(*(x[..., half] for x in leaves["acc"])) for name, half in halves.items()}
    for name, kind in epilogue.operands:
        x = constant(a, operands[name]) if kind in ("scalar", "device_scalar") else operands[name]
        leaves[name] = Estimate(x[..., None, :] if kind == "column" else x[..., None] if kind == "row" else x, None)
    with numpy.errstate(all="ignore"):
        return rounded(Evaluator(a, epilogue, leaves, DTYPES[out_dtype].size < 4).evaluate(epilogue.tree), out_dtype)
