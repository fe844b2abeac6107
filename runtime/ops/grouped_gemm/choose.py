"""Chooses the kernel of a grouped product, without knowing the groups' sizes, which are on the device."""

import math
from dataclasses import dataclass

from ...core.driver import Device
from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...integers import bucket, maximum
from ...planning.planner import Planner
from ...planning.select import Estimate, Selection
from ...planning.views import View
from ...product import cost
from ...product.choose import (
    ProductRequest,
    b_parts,
    estimate_product,
    layout_for_b,
    row_bytes,
    usable_layouts,
    with_copy,
)
from ...product.invariance import UNCUT
from ...product.reductions import reduce_nothing
from ...product.schedule import Problem, count_tiles
from ...product.spec import spec_of, tiling_for
from .infer import Alone, Product

MAX_ROWS = 2**30
REPACK_ADVICE = "Give it rows that start on 16 bytes, or add a kernel for this layout."


@dataclass(frozen=True)
class GroupedRequest(ProductRequest):
    usable_b: tuple[str, ...]  # the layouts of B that need no copy

    def estimate(self, kernel: Kernel, problem: Problem, device: Device, sms: int) -> Estimate:
        """The problem's batches are the groups, and its M is the rows of all of them."""
        busy = max(1, min(problem.batch, problem.m))
        mean, us = problem.m / busy, 0.0
        # These shares of the groups' sizes mix balanced, random and skewed routings.
        sizes = (0.3, mean), (0.2, mean - mean**0.5), (0.2, mean + mean**0.5), (0.27, 0.55 * mean), (0.03, 5 * mean)
        for share, size in sizes:
            likely = problem._replace(m=max(1, round(size)), batch=busy)
            workers = cost.likely_workers(sms, tiling := tiling_for(kernel, likely.m), device)
            # Rows that are sorted on the device are cut along K only where all of them are.
            whole = problem.gathered and 2 * math.prod(count_tiles(likely, tiling)[:3]) > workers
            estimate = estimate_product(kernel, likely, device, sms, UNCUT if whole or self.invariant else None)
            us += share * estimate.us
        weight_bytes = problem.batch * problem.k * problem.n * self.types.sums * self.types.format.size
        copied_bytes = 0 if spec_of(kernel).layout["b"] in self.usable_b else weight_bytes
        return with_copy(estimate._replace(us=us), copied_bytes, device)


def choose_product(planner: Planner, product: Product) -> Selection:
    w, rows, out_bytes = product.w.broadcast(product.w.shape), product.rows, product.types.out_bytes
    if any(size > MAX_ROWS for size in (rows, *w.shape)):
        raise ArgumentError(f"the rows, K and N must each number at most {MAX_ROWS:,}.")
    layout = (("b", layout_for_b(planner, w.transposed(), product.types)),)
    op = "moe_gemm" if product.routed else "grouped_gemm"
    usable = usable_layouts(parts_of(product), "col", "row")
    request = GroupedRequest(op, product.types, layout, None, usable, invariant=planner.invariant)
    groups, k, n = w.shape[0], w.shape[1], maximum(product.shape[-1], 1)
    problem = Problem.of(0, n, k, 1, out_bytes, (k * w.size, row_bytes(w), n * out_bytes)).bucket()
    problem = problem._replace(m=bucket(rows, 1, 3), batch=groups, gathered=product.routed, grouped=True)
    return planner.selector(request).select(problem, (rows, *w.shape))


def choose_alone(planner: Planner, alone: Alone) -> tuple[Alone, Selection] | None:
    selection = choose_product(planner, alone.product)
    if not alone.outputs.elements:
        reduce_nothing(planner, alone.product.formula, alone.outputs)
        return None
    return alone, selection


def parts_of(product: Product) -> tuple[View, ...]:
    """B, or its gate and up halves, as `[E, N, K]`."""
    return b_parts(product.w.broadcast(product.w.shape).transposed(), product.formula)
