"""A product that sends each token through its own experts. It is a grouped product whose rows the device sorts."""

import math
from collections.abc import Mapping
from typing import Any

from ...core.errors import ArgumentError
from ...dtypes import KNOWN_DTYPES
from ...planning.call import Call
from ...planning.operation import Caller, Operation
from ...planning.views import View
from ...product.infer import checked_out_dtype
from ...product.weights import other_arrays, unwrap, unwrap_scaled
from ..grouped_gemm.bind import bind_alone
from ..grouped_gemm.choose import REPACK_ADVICE, choose_alone
from ..grouped_gemm.infer import Alone, Options, check_indices, infer_alone, infer_product


def picks_of(x: View, experts: View) -> int:
    if len(experts.shape) not in (1, 2) or experts.shape[0] != x.shape[0]:
        tokens = x.shape[0]
        raise ArgumentError(f"experts has shape {list(experts.shape)}, and must be [{tokens}] or [{tokens}, top_k].")
    return math.prod(experts.shape[1:])


def infer(call: Call[Options]) -> Alone:
    x, experts = call.arrays["x"], check_indices(call.arrays["experts"])
    if len(x.shape) not in (2, 3):
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, K] or [T, R, K].")
    picks, repeats = picks_of(x, experts), math.prod(x.shape[1:-1])
    product = infer_product(call, call.options, x, "w", (*experts.shape, *x.shape[1:-1]), routed=True)
    return infer_alone(call, product, x, experts)._replace(picks=picks, repeats=repeats)


OPERATION = Operation(
    name="moe_gemm",
    arrays=("x", "w", "experts"),
    optional_arrays=other_arrays("x", "w"),
    options=Options,
    dtypes=KNOWN_DTYPES,
    infer=infer,
    choose=choose_alone,
    bind=bind_alone,
    repack_advice=REPACK_ADVICE,
)


def moe_gemm(
    self: Caller,
    x: Any,
    w: Any,
    experts: Any,
    /,
    *,
    epilogue: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Multiplies each token `x[t]` by `w[e]` for each `e` in `experts[t]`. An unknown expert gives zeros."""
    (x, x_block), (w, packing, w_block) = unwrap_scaled(x, "x", named), unwrap(w, "w", named)
    out_dtype = out_dtype if out_dtype is None else checked_out_dtype(out_dtype)
    options = Options(epilogue, out_dtype, precision, packing, x_block, w_block)
    return self._call(OPERATION, self._name, options, (x, w, experts), operands, named, out, stream, sms)
