"""Plans a GEMM that sends each token through its own experts."""

import math
from collections.abc import Sequence

from ..core.errors import ArgumentError
from ..dtypes import ALL_DTYPES
from ..planning.plan import Planner, Report
from ..planning.views import View
from . import grouped
from .grouped import REPACK_ADVICE as REPACK_ADVICE

ARRAYS = ("x", "w", "experts")
OUTPUTS = ("out",)
DTYPES = ALL_DTYPES


def picks_of(x: View, experts: View) -> int:
    if len(experts.shape) not in (1, 2) or experts.shape[0] != x.shape[0]:
        tokens = x.shape[0]
        raise ArgumentError(f"experts has shape {list(experts.shape)}, and must be [{tokens}] or [{tokens}, top_k].")
    return math.prod(experts.shape[1:])


def plan(planner: Planner, names: Sequence[str], name: str | None, *options: object) -> tuple[Report, Sequence[View]]:
    x, w, experts = grouped.arrays(planner, ARRAYS, "experts")
    if len(x.shape) not in (2, 3):
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, K] or [T, R, K].")
    counts = {"picks": picks_of(x, experts), "repeats": math.prod(x.shape[1:-1])}
    leading, operands = (*experts.shape, *x.shape[1:-1]), dict(zip(names, planner.inputs[3:], strict=True))
    product = grouped.Product.of(planner, "moe_gemm", name, math.prod(leading), x, w, options, operands)
    return grouped.plan_one(planner, product, x, experts, leading, operands, counts)
