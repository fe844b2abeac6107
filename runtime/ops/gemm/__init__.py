"""A matrix product with a fused epilogue."""

from collections.abc import Mapping
from typing import Any

from ...dtypes import KNOWN_DTYPES
from ...planning.operation import Caller, Operation
from ...product import addends
from ...product.infer import checked_out_dtype
from ...product.schedule import checked_splits
from ...product.weights import other_arrays, unwrap, unwrap_scaled
from ...quantized.weight import QuantizedWeight
from ...scaled import Scaled
from . import bind, choose, infer
from .infer import Options

_WRAPPED, _SEVERAL = (QuantizedWeight, Scaled), (tuple, list)
OPERATION = Operation(
    name="gemm",
    arrays=("a", "b"),
    optional_arrays=(*other_arrays("a", "b"), *(name for pair in addends.NAMES for name in pair)),
    options=Options,
    dtypes=KNOWN_DTYPES,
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
    """`epilogue(a @ b)` for `[..., M, K]` by `[..., K, N]`. Batch axes broadcast, and any strides will do.

    If `a` and `b` are tuples, `acc` is the sum of their pairs' products.
    """
    packing = a_block = b_block = None
    if type(a) in _SEVERAL or type(b) in _SEVERAL:
        a, b = addends.unwrap_pairs(a, b, named)
    if isinstance(a, Scaled):
        a, a_block = unwrap_scaled(a, "a", named)
    if isinstance(b, _WRAPPED):
        b, packing, b_block = unwrap(b, "b", named)
    out_dtype = out_dtype if out_dtype is None else checked_out_dtype(out_dtype)
    options = Options(
        epilogue,
        out_dtype,
        precision,
        schedule,
        splits if splits is None else checked_splits(splits),
        packing,
        a_block,
        b_block,
    )
    return self._call(OPERATION, self._name, options, (a, b), operands, named, out, stream, sms)
