"""Turns an array into 8-bit values and the scales of their blocks."""

from collections.abc import Sequence
from typing import Any

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import BYTES, SCALE_TYPES, dtype_name
from ...planning.operation import Caller, Operation
from ...planning.plan import Report
from ...scaled import Scaled, checked_block
from .plan import OUTPUTS, Options, bind, choose, infer

OPERATION = Operation(
    name="to_scaled",
    arrays=("x",),
    outputs=OUTPUTS,
    options=Options,
    dtypes=(*SCALE_TYPES, *BYTES),
    infer=infer,
    choose=choose,
    bind=bind,
    repack_advice="Give it leading axes that one stride can walk.",
)


def to_scaled(
    self: Caller,
    x: Any,
    /,
    block: Sequence[int] = (1, 128),
    *,
    dtype: object = None,
    scale_dtype: object = None,
    out: Scaled | None = None,
    stream: object = None,
    sms: int | None = None,
) -> Any:
    """A `Scaled` of e4m3 and fp32, or of these types. Each scale takes its block's peak to the greatest value."""
    block, given, defaults = checked_block(block), None, ("e4m3", "fp32")
    if out is not None:
        if not isinstance(out, Scaled):
            raise ArgumentTypeError(f"out must be a Scaled, and is a {type(out).__name__}.")
        if _within(out.shape, out.block) != _within(out.shape, block):
            raise ArgumentError(f"out has the block {out.block}, and block is {block}.")
        given, defaults = (out.values, out.scales), (out.values.dtype, out.scales.dtype)
    types = [dtype_name(y if x is None else x) for x, y in zip((dtype, scale_dtype), defaults, strict=True)]
    result = self._call(OPERATION, None, Options(block, types[0], types[1]), (x,), None, {}, given, stream, sms)
    return result if isinstance(result, Report) else out or Scaled(result[0], result[1], block)


def _within(shape: tuple[int, ...], block: tuple[int, int]) -> list[int]:
    """A block's sizes, with -1 for any that covers its axis."""
    return [size if size < extent else -1 for size, extent in zip(block, shape[-2:], strict=True)]
