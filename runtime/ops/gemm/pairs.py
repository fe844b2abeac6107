"""A sum of products whose later pairs go through the stages, as more of K. `sm90/pairs_mainloop.cuh` loads them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from ...core.manifest import Kernel
from ...integers import maximum, round_up
from ...planning.arguments import Int32, Values, named
from ...planning.planner import Planner
from ...planning.views import View
from ...product.addends import HEAD, readable
from ...product.bind import B_PARTS, Product, matrix
from ...product.choose import Usable, b_parts
from ...product.schedule import Problem
from ...product.spec import spec_of


class PairDepth(NamedTuple):
    k: Int32


def prefix_of(pair: int) -> str:
    return f"pair{pair}"


def suits_stages(product: Product, layout: Mapping[str, str], may_copy: bool) -> bool:
    """Whether no later pair would need a copy only for that. A long one is worth it, if it may be copied."""

    def suits(a: View, b: View) -> bool:
        usable = Usable.of(a, b_parts(b, product.formula))
        if layout["a"] in usable.a and layout["b"] in usable.b:
            return True
        return bool(a.shape[-1] > HEAD) and (may_copy or not (readable(a) and readable(b)))

    return all(x.a.dtype == product.a.dtype == product.b[0].dtype and suits(*x) for x in product.addends)


def with_staged_addends(
    planner: Planner, kernel: Kernel, product: Product, problem: Problem
) -> tuple[Product, Problem, Values]:
    """As one product, in whose K each pair takes whole iterations, and at least one."""
    spec, values = spec_of(kernel), Values()
    for pair, (a, b) in enumerate(product.addends, 1):
        values |= matrix(planner, kernel, f"{prefix_of(pair)}_a", a, k_major=spec.layout["a"] == "row")
        for name, part in zip(B_PARTS, b_parts(b, product.formula), strict=False):
            values |= matrix(planner, kernel, f"{prefix_of(pair)}_{name}", part, k_major=spec.layout["b"] == "col")
    depths = problem.k, *(x.a.shape[-1] for x in product.addends)
    for pair, depth in enumerate(depths):
        values |= named(PairDepth(depth), prefix_of(pair))
    whole = sum(round_up(maximum(depth, 1), spec.tile[2] * spec.cluster_k) for depth in depths)
    return dataclasses.replace(product, addends=()), problem._replace(k=whole), values
