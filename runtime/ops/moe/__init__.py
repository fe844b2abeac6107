"""A mixture-of-experts layer: one routing, two products on `moe_gemm`'s kernels, and the weighted sum."""

from collections.abc import Mapping
from typing import Any

from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.weights import other_arrays, unwrap
from ..grouped_gemm.choose import REPACK_ADVICE
from .plan import Options, bind, choose, infer

OPERATION = Operation(
    name="moe",
    arrays=("x", "w_in", "w_out", "experts", "weights"),
    optional_arrays=other_arrays("w_in", "w_out"),
    options=Options,
    dtypes=ALL_DTYPES,
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice=REPACK_ADVICE,
)


def moe(
    self: Caller,
    x: Any,
    w_in: Any,
    w_out: Any,
    experts: Any,
    weights: Any,
    /,
    *,
    activation: str = "silu(gate) * up",
    precision: str | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Each token's sum, over its experts `e`, of its weight times `activation(x @ w_in[e]) @ w_out[e]`."""
    (w_in, first), (w_out, second) = unwrap(w_in, "w_in", named), unwrap(w_out, "w_out", named)
    options, arrays = Options(activation, precision, first, second), (x, w_in, w_out, experts, weights)
    return self._call(OPERATION, None, options, arrays, operands, named, out, stream, sms)
