"""A matrix product with a fused epilogue."""

from collections.abc import Mapping
from typing import Any

from ...dtypes import ALL_DTYPES
from ...planning.operation import Caller, Operation
from ...product.infer import checked_out_dtype
from ...product.schedule import checked_splits
from ...product.weights import other_arrays, unwrap
from ...quantized.weight import QuantizedWeight
from . import bind, choose, infer
from .infer import Options

OPERATION = Operation(
    name="gemm",
    arrays=("a", "b"),
    optional_arrays=other_arrays("b"),
    options=Options,
    dtypes=ALL_DTYPES,
    infer=infer.infer,
    choose=choose.choose,
    bind=bind.bind,
    repack_advice="Give it rows that start on 16 bytes, or add a kernel for this layout.",
)


def gemm(
    self: Caller,
    a: Any,
    b: Any,
    /,
    *,
    epilogue: str | None = None,
    out_dtype: object = None,
    precision: str | None = None,
    schedule: str | None = None,
    splits: int | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """`epilogue(a @ b)` for `[..., M, K]` by `[..., K, N]`. Batch axes broadcast, and any strides will do."""
    packing = None
    if isinstance(b, QuantizedWeight):
        b, packing = unwrap(b, "b", named)
    out_dtype = out_dtype if out_dtype is None else checked_out_dtype(out_dtype)
    options = Options(
        epilogue, out_dtype, precision, schedule, splits if splits is None else checked_splits(splits), packing
    )
    return self._call(OPERATION, self._name, options, (a, b), operands, named, out, stream, sms)
