"""The calls on which it is checked and timed, and their reference."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from cutlass_codegen.runtime.integers import ceil_div

from ...checks.calls import Call, Case, shape_text
from ...checks.estimate import Array, Estimate, Mismatch, namespace, product, wide
from ...checks.inputs import Inputs, Values
from ...product import calls as products
from ...product.reference import Reference, described
from ..grouped_gemm import calls as forward

_ELEMENTS_AT_ONCE = 1 << 25


def call(spec: dict[str, Any], shape: dict[str, int], routing: forward.Routing = forward.uniform) -> Call:
    tokens, experts, k, n = (shape[key] for key in forward.KEYS)
    x, dy = products.inputs(spec | {"layout": {}}, (tokens, k), (tokens, n), ceil_div(tokens, experts))
    extents = {"column": (n,), "row": (k,), "element": (experts, k, n)}
    return products.call(spec, {"x": x, "dy": dy, "ends": forward.ends(shape, routing)}, (experts, k, n), extents, 1)


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; unaligned; mostly empty experts; a few long groups; and more tiles than SMs."""
    (m, n, k), side = spec["tile"], math.isqrt(sms) + 1
    sizes = [(3, 2, 7, 10), (5 * k + 1, 3, m + 1, 2 * n + 2), (40, 300, 24, 32), (4100, 3, m + 8, n + 16)]
    for size in [*sizes, (3 * (spec["stages"] + 1) * k, 3, side * m - 24, side * n - 16)]:
        shape = dict(zip(forward.KEYS, (*size[:3], products.whole_columns(spec, size[3])), strict=True))
        yield Case(shape_text(shape), call(spec, shape, forward.skewed_with_gaps))


def peer(inputs: Inputs) -> Callable[[], Any] | None:
    import torch

    x, dy, ends = inputs.arrays
    return functools.partial(torch._grouped_mm, x.T, dy, offs=ends) if x.dtype == torch.bfloat16 else None


def sums(x: Array, dy: Array, ends: Array, form: Any) -> Estimate:
    bounds = itertools.pairwise(itertools.accumulate([0, *map(int, ends.tolist())], max))
    each = [product(wide(x[begin:end]).mT, wide(dy[begin:end]), form) for begin, end in bounds]
    return Estimate(*(namespace(x).stack(parts) for parts in zip(*each, strict=True)))


def compare(values: Values) -> tuple[Mismatch, str]:
    (x, dy, ends), types = values.arrays, products.types_in(values.call.spec)
    (experts, k, n), xp = (len(ends), x.shape[1], dy.shape[1]), namespace(x)
    reference = Reference(types, values.operands, (experts, k, n), wide(x[:0]), products.indexed_shapes(values.call))
    for start in range(0, k, step := max(1, _ELEMENTS_AT_ONCE // max(experts * n, 1))):
        rows = xp.arange(start, min(start + step, k), device=x.device)
        reference.add(sums(x[:, start : start + step], dy, ends, types.format), rows)
    return described(reference.worst(values.outputs))
