"""A mixture-of-experts layer: one routing, two products on `moe_gemm`'s kernels, and the weighted sum."""

from collections.abc import Mapping
from typing import Any

from ...dtypes import KNOWN_DTYPES
from ...planning.operation import Caller, Operation
from ...product.weights import other_arrays, unwrap, unwrap_scaled
from ..grouped_gemm.choose import REPACK_ADVICE
from .infer import Options, infer
from .plan import bind, choose

OPERATION = Operation(
    name="moe",
    arrays=("x", "w_in", "w_out", "experts", "weights"),
    optional_arrays=other_arrays("x", "w_in", "w_out"),
    options=Options,
    dtypes=KNOWN_DTYPES,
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
    output: Any = None,
    weigh: Any = None,
    precision: str | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Each token's sum, over its experts `e`, of its weight times `output(activation(x @ w_in[e]) @ w_out[e])`.

    With `weigh="input"`, the weight multiplies `x` instead.
    """
    if not isinstance(output, (str, type(None))):  # an operand may have either name
        named["output"], output = output, None
    if not isinstance(weigh, (str, type(None))):
        named["weigh"], weigh = weigh, None
    x, x_block = unwrap_scaled(x, "x", named)
    w_in, in_packing, in_block = unwrap(w_in, "w_in", named)
    w_out, out_packing, out_block = unwrap(w_out, "w_out", named)
    options = Options(activation, output, weigh, precision, in_packing, out_packing, x_block, in_block, out_block)
    return self._call(OPERATION, None, options, (x, w_in, w_out, experts, weights), operands, named, out, stream, sms)
