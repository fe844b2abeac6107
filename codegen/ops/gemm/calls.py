"""The calls on which a GEMM kernel is checked and timed."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from cutlass_codegen.runtime.integers import maximum
from cutlass_codegen.runtime.product import addends

from ...checks.calls import Array, Call, Case
from ...checks.inputs import Inputs
from ...product import calls as product

_RANK = 16  # the K of a further product, unless a shape has its own
_AWKWARD_RANKS = (3, False), (10, True), (56, False), (16, True), (16, False)  # with whether its B is row-major


def shape_text(shape: dict[str, int]) -> str:
    return f"{shape['m']}x{shape['n']}x{shape['k']}" + f"x{shape['batch']}" * (shape["batch"] > 1)


def call(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    batch = (shape["batch"],) if shape["batch"] > 1 else ()
    m, k, n = shape["m"], shape["k"], shape["n"] // product.formula_of(spec).sums
    a, b = product.inputs(spec, (*batch, m, k), (*batch, k, shape["n"]), maximum(k, 1))
    extents = {"column": (n,), "row": (m,), "element": (*batch, m, n)}
    plain = product.call(spec, {"a": a, "b": b}, (*batch, m, n), extents, len(batch))
    for (left, right), dtype in zip(addends.NAMES, spec.get("addends", ()), strict=False):
        rank = shape.get("rank", _RANK)
        plain.operands[left] = Array((*batch, m, rank), dtype, "row", rank**-0.25)
        plain.operands[right] = Array((rank, shape["n"]), dtype, "row" if shape.get("turned") else "col", rank**-0.25)
    return plain


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; unaligned; batched; few tiles with a long K; and over two tiles for each SM, with ragged edges."""
    (m, n, k), side = spec["tile"], math.isqrt(2 * sms) + 1
    sizes = [(3, 10, 7, 1), (m + 1, 2 * n + 2, 3 * k + 1, 1), (m + 8, n + 16, k + 8, 3), (m + 8, n + 16, 8200, 1)]
    sizes.append((side * m - 24, side * n - 16, (spec["stages"] + 1) * k + 8, 1))
    sizes += [(m + 8, columns, k, 1) for columns in product.columns_past_constants(spec)]
    for (rows, columns, depth, batch), (rank, turned) in zip(sizes, itertools.cycle(_AWKWARD_RANKS)):
        shape = {
            "m": rows,
            "n": product.whole_columns(spec, columns),
            "k": depth * ("empty" not in spec),
            "batch": batch,
        }
        yield Case(shape_text(shape), call(spec, shape | {"rank": rank, "turned": turned}))


def peer(inputs: Inputs) -> Callable[[], Any]:
    import torch

    a, b = inputs.values().arrays
    if "scales" in inputs.call.spec:  # the peer has the same numbers in bf16
        a, b = a.bfloat16(), b.bfloat16()
    return functools.partial(torch.matmul, a, b.to(a.dtype) if "group_size" in inputs.call.spec else b)
