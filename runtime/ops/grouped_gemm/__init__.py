"""A product whose rows are sorted into groups, each with its own weights. `moe_gemm` and `moe` build on its modules."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import ArgumentError
from ...dtypes import KNOWN_DTYPES
from ...planning.call import Call
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from ...product.weights import other_arrays, unwrap, unwrap_scaled
from .bind import bind_alone
from .choose import REPACK_ADVICE, choose_alone
from .infer import Alone, Options, check_indices, infer_alone, infer_product


def _infer(call: Call[Options]) -> Alone:
    x, ends = call.arrays["x"], check_indices(call.arrays["ends"])
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, K].")
    product = infer_product(call, call.options, x, "w", x.shape[:1], routed=False)
    if ends.shape != product.w.shape[:1]:
        raise ArgumentError(
            f"ends has shape {list(ends.shape)}, and must be [{product.w.shape[0]}]: where each group ends."
        )
    return infer_alone(call, product, x, ends)


OPERATION = Operation(
    name="grouped_gemm",
    arrays=("x", "w", "ends"),
    optional_arrays=other_arrays("x", "w"),
    options=Options,
    dtypes=KNOWN_DTYPES,
    infer=_infer,
    choose=choose_alone,
    bind=bind_alone,
    repack_advice=REPACK_ADVICE,
)


def grouped_gemm(
    self: Caller,
    x: Any,
    w: Any,
    ends: Any,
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
    """Multiplies the rows of `x [T, K]` from `ends[e - 1]` to `ends[e]` by `w[e]`. Any later rows give zeros."""
    (x, x_block), (w, packing, w_block) = unwrap_scaled(x, "x", named), unwrap(w, "w", named)
    out_dtype = out_dtype if out_dtype is None else checked_out_dtype(out_dtype)
    options = Options(epilogue, out_dtype, precision, packing, x_block, w_block)
    return self._call(OPERATION, self._name, options, (x, w, ends), operands, named, out, stream, sms)
