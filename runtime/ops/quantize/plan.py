"""Plans the quantization of a weight."""

from typing import Annotated, Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError, NoKernelError, no_kernel
from ...core.manifest import Kernel
from ...dtypes import FLOATS
from ...helpers import repack
from ...integers import ceil_div
from ...planning.arguments import Address, Bytes, Int32, Int64, OutputBytes, named, pointer_to
from ...planning.call import Call
from ...planning.planner import Outcome, Planner
from ...planning.views import View
from ...product.choose import batched, merges
from ...product.weights import check_packed
from ...quantized import arrays
from ...quantized.layout import Layout

TERMS = ("scales", "offsets")


class Options(NamedTuple):
    layout: Layout


class Checked(NamedTuple):
    w: View
    layout: Layout
    words: View
    factors: View


class Weights(NamedTuple):
    w: Bytes
    type: Int32  # an index into `FLOATS`; the factors have it too
    matrices: Int32
    rows: Int32
    columns: Int32
    matrix_stride: Int64
    row_stride: Int64
    column_stride: Int64


class Factors(NamedTuple):
    factors: OutputBytes
    pitch: Int32
    groups: Int32
    group_size: Int32


class Codes(NamedTuple):
    words: Annotated[Address, pointer_to("unsigned")]  # null in the launch that writes the factors
    slabs: Int32
    bits: Int32
    width: Int32


def infer(call: Call[Options]) -> Checked:
    w, layout = call.arrays["w"], call.options.layout
    if w.dtype not in ("fp16", "bf16"):
        raise ArgumentTypeError("w must be fp16 or bf16, as the activations will be.")
    words = call.output(layout.words_shape, "int32", "out.codes")
    factors = call.output(layout.factors_shape, w.dtype, "out.scales")
    check_packed("out", layout, words, factors)
    return Checked(w, layout, words, factors)


def choose(planner: Planner, checked: Checked) -> tuple[Checked, Kernel] | None:
    try:
        return (checked, planner.helper("quantize")) if checked.w.elements else None
    except NoKernelError:  # it comes with any quantized product
        raise no_kernel({"name": "int4", "op": "gemm", "dtype": {"a": checked.w.dtype, "b": "int4"}}) from None


def bind(planner: Planner, chosen: tuple[Checked, Kernel]) -> Outcome:
    (w, layout, words, factors), kernel = chosen
    w = batched(w if merges(w) else repack.packed_copy(planner, w))
    for target, threads in ((None, factors.elements // len(TERMS)), (words, words.elements)):
        planner.launch(
            kernel,
            planner.looping_blocks(ceil_div(threads, kernel.launch.block)),
            named(Weights(w, FLOATS.index(w.dtype), *w.shape, *w.strides)),
            named(Factors(factors, factors.shape[-1], layout.groups, layout.group_rows)),
            named(Codes(target, layout.slabs, layout.bits, layout.width)),
        )
    return Outcome(kernel, planner.sms)


def check_finite(options: Options, results: tuple[Any, Any]) -> None:
    scales = results[1][..., TERMS.index("scales"), : options.layout.shape[-1]]
    if not arrays.finite(scales):
        raise ArgumentError("w holds a NaN or an infinity, so it cannot be quantized.")
