"""Plans the quantization of a weight: one launch for its factors, and one for its codes."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError, NoKernelError, no_kernel
from ..dtypes import FLOATS
from ..frameworks import describe
from ..frameworks.base import stream_handle
from ..planning.launch import HostScalar, Launch, Value
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.views import View
from ..quantized import arrays
from ..quantized.layout import Layout
from ..quantized.weight import QuantizedWeight
from . import repack
from .gemm_arguments import batched, merges
from .weights import check_packed

ARRAYS = ("w",)
OUTPUTS = ("out.codes", "out.scales")
DTYPES = (*FLOATS, "int32")
REPACK_ADVICE = "Give it leading axes that one stride can walk."
TERMS = ("scales", "offsets")


def call(
    dispatch: Callable[..., Any],
    w: Any,
    bits: int,
    group_size: int | None,
    out: object,
    stream: object,
    sms: int | None,
) -> QuantizedWeight:
    if isinstance(w, numbers.Real):
        raise ArgumentTypeError("w must be an array, not a number.")
    described = describe(w)
    layout, given = Layout.checked(described.shape, bits, group_size, TERMS), None
    if out is not None:
        if not isinstance(out, QuantizedWeight) or out._layout != layout or out._order is not None:
            raise ArgumentError("out must come from quantize, with the same shape, bits and group_size.")
        given = out._words, out._factors
    words, factors = dispatch(sys.modules[__name__], (None, layout), (w,), None, {}, given, stream, sms)
    if stream is not None:
        driver.wait(described.device, stream_handle(stream))
    weight = out or QuantizedWeight(words, factors, None, layout)
    if not arrays.finite(weight.scales):
        raise ArgumentError("w holds a NaN or an infinity, so it cannot be quantized.")
    return weight


def plan(planner: Planner, names: Sequence[str], name: None, layout: Layout) -> tuple[Report, Sequence[View]]:
    (w,) = planner.inputs
    if isinstance(w, HostScalar) or w.dtype not in ("fp16", "bf16"):
        raise ArgumentTypeError("w must be fp16 or bf16, as the activations will be.")
    words, factors = planner.output(layout.words_shape, "int32"), planner.output(layout.factors_shape, w.dtype, 1)
    check_packed("out", layout, words, factors)
    if not w.elements:
        return Report(None, None, 0, 0, (), 0.0), ()
    try:
        kernel = planner.offer(AnyKernel("quantize", planner.device.arch))[0]
    except NoKernelError:  # it comes with any quantized product
        raise no_kernel({"name": "int4", "op": "gemm", "dtype": {"a": w.dtype, "b": "int4"}}) from None

    w = batched(w if merges(w) else repack.packed_copy(planner, w))
    values: dict[str, Value] = {"w": w, "type": FLOATS.index(w.dtype), "factors": factors, "pitch": factors.shape[-1]}
    values |= zip(("matrices", "rows", "columns"), w.shape, strict=True)
    values |= zip(("matrix_stride", "row_stride", "column_stride"), w.strides, strict=True)
    values |= {"groups": layout.groups, "group_size": layout.group_rows, "slabs": layout.slabs}
    values |= {"bits": layout.bits, "width": layout.width}
    for target, threads in ((None, math.prod(factors.shape) // len(TERMS)), (words, words.elements)):
        blocks = repack.blocks_for(planner, -(-threads // kernel.launch.block))
        planner.launches.append(Launch(kernel, blocks, {**values, "words": target}))
    return planner.report(kernel, "data_parallel", planner.sms, 0.0), ()
