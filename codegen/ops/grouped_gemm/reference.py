"""A product in which each row has its own weights, and its epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime.epilogue import MAIN
from cutlass_codegen.runtime.product.spec import Types

from ...checks.estimate import Array, Mismatch, namespace, product, wide
from ...checks.inputs import Values
from ...product.calls import indexed_shapes, types_in
from ...product.reference import Reference, described


def grouped(
    x: Array,
    weights: Callable[[int], Array],
    groups: Array,
    shape: tuple[int, int],
    types: Types,
    operands: Mapping[str, Any],
    indexed: Mapping[str, Sequence[int]] | None = None,
) -> Reference:
    """Row `i` of `x` is multiplied by `weights(groups[i])`, and gives zeros if that is negative."""
    xp, x = namespace(x), wide(x)
    reference = Reference(types, operands, shape, x, indexed)
    for group in {*xp.unique(groups).tolist()} - {-1}:
        rows = xp.arange(len(x), device=x.device)[groups == group]
        reference.add(product(x[rows], wide(weights(group)), types.format), rows, group)
    return reference


def compare(values: Values) -> tuple[Mismatch, str]:
    x, _, ends = values.arrays
    rows = namespace(x).arange(x.shape[0], device=x.device)
    return compare_by_expert(values, (rows[:, None] >= ends).sum(1))


def compare_by_expert(values: Values, experts: Array) -> tuple[Mismatch, str]:
    """`experts` has each row's. One past the last stands for none."""
    (x, w, _), types, xp = values.arrays, types_in(values.call.spec), namespace(experts)
    experts = xp.asarray(xp.where(experts < w.shape[0], experts, -1), dtype=xp.int64)
    shape = len(x), w.shape[2] // types.sums
    reference = grouped(x, w.__getitem__, experts, shape, types, values.operands, indexed_shapes(values.call))
    mismatch, name = found = reference.worst(values.outputs)
    return described(found, f" of expert {int(experts[mismatch.at[0]])}" if name == MAIN else "")
