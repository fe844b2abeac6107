"""Plans a grouped GEMM, whose rows are already sorted by group."""

from collections.abc import Sequence

from ..core.errors import ArgumentError
from ..dtypes import ALL_DTYPES
from ..planning.plan import Planner, Report
from ..planning.views import View
from . import grouped
from .grouped import REPACK_ADVICE as REPACK_ADVICE

ARRAYS = ("x", "w", "ends")
OUTPUTS = ("out",)
DTYPES = ALL_DTYPES


def plan(planner: Planner, names: Sequence[str], name: str | None, *options: object) -> tuple[Report, Sequence[View]]:
    x, w, ends = grouped.arrays(planner, ARRAYS, "ends")
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, K].")
    operands = dict(zip(names, planner.inputs[3:], strict=True))
    product = grouped.Product.of(planner, "grouped_gemm", name, x.shape[0], x, w, options, operands)
    if ends.shape != w.shape[:1]:
        raise ArgumentError(f"ends has shape {list(ends.shape)}, and must be [{w.shape[0]}]: where each group ends.")
    return grouped.plan_one(planner, product, x, ends, x.shape[:1], operands, {})
