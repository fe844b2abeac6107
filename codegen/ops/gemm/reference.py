"""A GEMM and its epilogue, a few rows at a time so that the reference fits in memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from cutlass_codegen.runtime.product.spec import Types

from ...checks.estimate import Array, Mismatch, namespace, product, wide
from ...checks.inputs import Values
from ...product.calls import indexed_shapes, types_in
from ...product.reference import Reference, described

_ELEMENTS_AT_ONCE = 1 << 25


def gemm(
    a: Array, b: Array, types: Types, operands: Mapping[str, Any], indexed: Mapping[str, Sequence[int]] | None = None
) -> Reference:
    batch, m, b = numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], wide(b)
    reference = Reference(types, operands, (*batch, m, b.shape[-1] // types.sums), b, indexed)
    step = max(1, _ELEMENTS_AT_ONCE // max(math.prod(batch) * b.shape[-1], 1))
    for start in range(0, m, step):
        rows = namespace(b).arange(start, min(start + step, m), device=b.device)
        reference.add(product(wide(a[..., start : start + step, :]), b, types.format), rows)
    return reference


def compare(values: Values) -> tuple[Mismatch, str]:
    (a, b), spec, types = values.arrays, values.call.spec, types_in(values.call.spec)
    found = gemm(a, b, types, values.operands, indexed_shapes(values.call)).worst(values.outputs)
    if "tile" not in spec:
        return described(found)
    *_, row, column = found[0].at
    return described(found, f" in tile {[row // spec['tile'][0], column * types.sums // spec['tile'][1]]}")
