"""A GEMM and its epilogue, a few rows at a time so that the reference fits in memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from cutlass_codegen.runtime.product import addends
from cutlass_codegen.runtime.product.spec import Types

from ...checks.estimate import FP32, Array, Estimate, Mismatch, namespace, product, wide
from ...checks.inputs import Values
from ...product.calls import indexed_shapes, types_in
from ...product.reference import Reference, described

_ELEMENTS_AT_ONCE = 1 << 25


def gemm(
    a: Array, b: Array, types: Types, operands: Mapping[str, Any], indexed: Mapping[str, Sequence[int]] | None = None
) -> Reference:
    """The further products of a sum are among the operands."""
    pairs = [[wide(operands[name]) for name in pair] for pair in addends.NAMES if pair[0] in operands]
    batch = numpy.broadcast_shapes(*(x.shape[:-2] for pair in ((a, b), *pairs) for x in pair))
    m, b = a.shape[-2], wide(b)
    reference = Reference(types, operands, (*batch, m, b.shape[-1] // types.sums), b, indexed)
    step = max(1, _ELEMENTS_AT_ONCE // max(math.prod(batch) * b.shape[-1], 1))
    for start in range(0, m, step):
        rows = namespace(b).arange(start, min(start + step, m), device=b.device)
        sums = product(wide(a[..., start : start + step, :]), b, types.format)
        for term in (product(left[..., start : start + step, :], right) for left, right in pairs):
            sums = Estimate(sums.value + term.value, sums.error + term.error + 2 * FP32 * abs(sums.value))
        reference.add(sums, rows)
    return reference


def compare(values: Values) -> tuple[Mismatch, str]:
    (a, b), spec, types = values.arrays, values.call.spec, types_in(values.call.spec)
    found = gemm(a, b, types, values.operands, indexed_shapes(values.call)).worst(values.outputs)
    if "tile" not in spec:
        return described(found)
    *_, row, column = found[0].at
    return described(found, f" in tile {[row // spec['tile'][0], column * types.sums // spec['tile'][1]]}")
