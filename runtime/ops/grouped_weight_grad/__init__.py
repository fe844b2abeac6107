"""The gradient of a grouped product's weights: a product whose groups lie along K."""

from collections.abc import Mapping
from typing import Any

from ...dtypes import KNOWN_DTYPES
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from .plan import NAME, Options, bind, choose, infer

OPERATION = Operation(
    name=NAME,
    arrays=("x", "dy", "ends"),
    options=Options,
    dtypes=KNOWN_DTYPES,
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice="Give it contiguous rows that start on 16 bytes.",
)


def grouped_weight_grad(
    self: Caller,
    x: Any,
    dy: Any,
    ends: Any,
    /,
    *,
    epilogue: str | None = None,
    out_dtype: object = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """`[E, K, N]`: for each group of rows, as `grouped_gemm` has them, `x[rows].T @ dy[rows]`. An empty one gives 0."""
    options = Options(epilogue, out_dtype if out_dtype is None else checked_out_dtype(out_dtype))
    return self._call(OPERATION, self._name, options, (x, dy, ends), operands, named, out, stream, sms)
