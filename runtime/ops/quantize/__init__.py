"""Quantizes a weight: one launch finds its factors, and another its codes."""

from typing import Any

from ...core.errors import ArgumentError
from ...dtypes import FLOATS
from ...planning.operation import Caller, Operation
from ...quantized.layout import Layout
from ...quantized.weight import QuantizedWeight
from .plan import TERMS, Options, bind, check_finite, choose, infer

OPERATION = Operation(
    name="quantize",
    arrays=("w",),
    outputs=("out.codes", "out.scales"),
    options=Options,
    dtypes=(*FLOATS, "int32"),
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice="Give it leading axes that one stride can walk.",
    prepares_weights=True,
    check_results=check_finite,
)


def quantize(
    self: Caller,
    w: Any,
    /,
    *,
    bits: int = 4,
    group_size: int | None = 128,
    out: QuantizedWeight | None = None,
    stream: object = None,
    sms: int | None = None,
) -> QuantizedWeight:
    """Rounds each group of `w [..., K, N]` to `bits` bits between its least and its greatest. It waits for that."""
    layout, given = Layout.checked(self._describe(w)[0], bits, group_size, TERMS), None
    if out is not None:
        if not isinstance(out, QuantizedWeight) or out._layout != layout or out._order is not None:
            raise ArgumentError("out must come from quantize, with the same shape, bits and group_size.")
        given = out._words, out._factors
    words, factors = self._call(OPERATION, None, Options(layout), (w,), None, {}, given, stream, sms)
    return out or QuantizedWeight(words, factors, None, layout)
