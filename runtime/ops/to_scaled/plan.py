"""Plans `to_scaled`. It is one launch, unless the blocks are too large for one SM each."""

import math
from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError, NoKernelError, no_kernel
from ...core.manifest import Kernel
from ...dtypes import BYTES, FLOATS, PEAKS, SCALE_TYPES
from ...helpers import repack
from ...integers import ceil_div, maximum, minimum
from ...planning.arguments import Float32, Int32, Int64, Named, OutputBytes, named
from ...planning.call import Call
from ...planning.planner import Outcome, Planner
from ...planning.views import View, dense_strides
from ...product.choose import batched, merges
from ...scaled import check_types, scales_shape
from ...tracing import where

OUTPUTS = ("out.values", "out.scales")
_RUN, _WARP = 4, 32
_WARP_ELEMENTS, _TEAM_ELEMENTS = 1024, 65536  # of the largest block that a warp takes, and a block of threads
_MAX_ELEMENTS = 2**31 - 1


class Options(NamedTuple):
    block: tuple[int, ...]
    dtype: str
    scale_dtype: str


class Checked(NamedTuple):
    x: View
    values: View
    scales: View
    block: tuple[int, ...]


class Matrices(NamedTuple):
    data: Annotated[OutputBytes, Named("{}")]
    type: Int32  # an index into `BYTES` for the values, and otherwise into `SCALE_TYPES`
    batch_stride: Int64
    row_stride: Int64
    column_stride: Int64


class Blocks(NamedTuple):
    """As `to_scaled.cuh` describes them."""

    batches: Int32
    rows: Int32
    columns: Int32
    height: Int32
    width: Int32
    team: Int32
    in_runs: Int32
    shared_rows: Int32
    limit: Float32


def infer(call: Call[Options]) -> Checked:
    """The results lie as `x` does, so a transposed weight stays one."""
    x, (block, dtype, scale_dtype) = call.arrays["x"], call.options
    if x.dtype not in FLOATS:
        raise ArgumentTypeError(f"x is {x.dtype}, and must be fp16, bf16 or fp32.")
    if (rank := len(x.shape)) < 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must have two axes or more.")
    check_types(dtype, scale_dtype)
    order = (*range(rank - 2), rank - 1, rank - 2) if _is_turned(x) else None
    values = call.output(x.shape, dtype, OUTPUTS[0], order)
    return Checked(x, values, call.output(scales_shape(x.shape, block), scale_dtype, OUTPUTS[1], order), block)


def choose(planner: Planner, checked: Checked) -> tuple[Checked, Kernel] | None:
    if checked.x.shape[-2] * checked.x.shape[-1] > _MAX_ELEMENTS or checked.scales.elements > _MAX_ELEMENTS:
        raise ArgumentError("a matrix of x, or its scales, would have 2^31 elements or more. Take it in parts.")
    try:
        return (checked, planner.helper("to_scaled")) if checked.scales.elements else None
    except NoKernelError:  # it comes with any scaled product
        raise no_kernel({"name": "scaled", "op": "gemm", "dtype": "int8", "scales": {"a": [1, 128]}}) from None


def bind(planner: Planner, chosen: tuple[Checked, Kernel]) -> Outcome:
    (x, values, scales, block), kernel = chosen
    for out in (values, scales):
        if not merges(out):
            raise ArgumentError(f"{out.name} must have leading axes that one stride can walk.")
    launch_to_scaled(planner, x, values, scales, block)
    return Outcome(kernel, planner.sms)


def launch_to_scaled(planner: Planner, x: View, values: View, scales: View, block: tuple[int, ...]) -> None:
    if _is_turned(x):
        x, values, scales, block = x.transposed(), values.transposed(), scales.transposed(), block[::-1]
    x, values, scales = (batched(y if merges(y) else repack.packed_copy(planner, y)) for y in (x, values, scales))
    height, width = (y if size < 0 else minimum(size, y) for y, size in zip(x.shape[1:], block, strict=True))
    limit = float(PEAKS[values.dtype])
    if height * width <= _TEAM_ELEMENTS or height == 1:
        return _launch(planner, x, values, scales, (height, width), limit)
    # The peaks of some rows of each block, then their peaks, and then the values.
    rows = min(16, max(1, _TEAM_ELEMENTS // 4 // width))
    rows = rows if block[0] < 0 else math.gcd(block[0], rows)
    shape = (x.shape[0], ceil_div(x.shape[1], rows), scales.shape[2])
    peaks, parts = planner.scratch("peaks", shape, dense_strides(shape), "fp32"), ceil_div(height, rows)
    _launch(planner, x, None, peaks, (rows, width), 1.0)
    _launch(planner, peaks, None, scales, (parts, 1), limit)
    _launch(planner, x, values, scales, (rows, width), limit, shared_rows=parts)


def _is_turned(x: View) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] > 1 and x.shape[-2] > 1


def _launch(
    planner: Planner,
    x: View,
    values: View | None,
    scales: View,
    block: tuple[int, int],
    limit: float,
    shared_rows: int = 0,
) -> None:
    kernel, (height, width) = planner.helper("to_scaled"), (maximum(size, 1) for size in block)
    team = where(height * width <= _WARP_ELEMENTS, _WARP, kernel.launch.block)
    in_runs = width % _RUN == x.shape[2] % _RUN == 0 and all(y.aligned(_RUN * y.size) for y in (x, values) if y)
    count = x.shape[0] * ceil_div(x.shape[1], height) * ceil_div(x.shape[2], width)
    planner.launch(
        kernel,
        planner.looping_blocks(maximum(ceil_div(count * team, kernel.launch.block), 1)),
        named(Matrices(x, SCALE_TYPES.index(x.dtype), *x.strides), "x"),
        named(
            Matrices(values, BYTES.index(values.dtype), *values.strides) if values else Matrices(None, 0, 0, 0, 0),
            "values",
        ),
        named(Matrices(scales, SCALE_TYPES.index(scales.dtype), *scales.strides), "scales"),
        named(Blocks._make((*x.shape, height, width, team, in_runs, shared_rows, limit))),
    )
