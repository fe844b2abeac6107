"""A quantized or scaled matrix in a call. Its codes take the matrix's place, and its other arrays go by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from ..core.archs import HOPPER_SKELETON
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import Kernel
from ..dtypes import FP8
from ..formats import BY_COLUMN
from ..helpers import repack
from ..planning.arguments import Address, Bytes, Int32, Int64, Mapped, Named, TensorMap, Values, named, pointer_to
from ..planning.call import Call
from ..planning.planner import Planner
from ..planning.views import View, dense_strides
from ..quantized.layout import SLAB_WORDS, STAGE, TERMS, Layout
from ..quantized.weight import QuantizedWeight
from ..scaled import Block, Scaled
from .bind import B_PARTS
from .scales import Blocks, blocks_of


class Codes(NamedTuple):
    """Of B, or of its gate or up half."""

    words: Annotated[Address, pointer_to("const char"), Named("{}")]


class MappedFactors(NamedTuple):
    factors: TensorMap


class StridedFactors(NamedTuple):
    """The strides are in bytes."""

    factors: Bytes
    plane_stride: Int64
    group_stride: Int64
    matrix_stride: Int64


class FactorCounts(NamedTuple):
    """What a tensor map would know, for a kernel that has none."""

    b_planes: Int32
    b_groups: Int32


class WeightShape(NamedTuple):
    """As `codes.cuh` describes them."""

    first_plane: Int32
    group_shift: Int32
    b_columns: Int32
    b_slabs: Int32
    b_repeat: Int32
    b_count: Int32


def other_arrays(*names: str) -> tuple[str, ...]:
    """Those that `unwrap` may add to a call, for the activations and the weights of these names."""
    parts = "scales", "g_idx", "multipliers"
    return (f"{names[0]}.scales", *(f"{name}.{part}" for name in names[1:] for part in parts))


def unwrap_scaled(matrix: Any, name: str, named: dict[str, Any]) -> tuple[Any, Block | None]:
    """The array that stands for a matrix in a call, and its block if it is scaled."""
    if not isinstance(matrix, Scaled):
        return matrix, None
    named[name + ".scales"] = matrix.scales
    return matrix.values, matrix.block


def unwrap(weight: Any, name: str, named: dict[str, Any]) -> tuple[Any, Layout | None, Block | None]:
    """The same for a weight, with its layout if it is quantized."""
    if not isinstance(weight, QuantizedWeight):
        values, block = unwrap_scaled(weight, name, named)
        return values, None, block
    named[name + ".scales"] = weight._factors
    if weight._order is not None:
        named[name + ".g_idx"] = weight._order
    if weight._multipliers is not None:
        named[name + ".multipliers"] = weight._multipliers
    return weight._words, weight._layout, None


def check_packed(name: str, layout: Layout, words: View, factors: View) -> None:
    for view, shape in ((words, layout.words_shape), (factors, layout.factors_shape)):
        dense = view._replace(strides=dense_strides(shape))
        if view.shape != shape or (
            view.elements and (view.misalignment or view.broadcast(shape).strides != dense.broadcast(shape).strides)
        ):
            raise ArgumentError(f"{name} was not made by quantize, or by a method of QuantizedWeight.")


def weight_of(
    call: Call[Any], name: str, layout: Layout | None, block: Sequence[int] | None = None
) -> "tuple[View, Quantized | None, Blocks | None]":
    """A product's B, as `[..., K, N]`, the rest of it if it is quantized, and any scales that its sums need."""
    words = call.arrays[name]
    if layout is None:
        for key in {f"{name}.g_idx", f"{name}.multipliers"} & call.arrays.keys():
            raise ArgumentTypeError(f"unexpected argument '{key}'.")
        return words, None, blocks_of(call, name, block, k_axis=-2)
    if layout.width > 8:
        raise ArgumentError(
            f"{name} has codes of {layout.bits} bits, and a product takes 8 at most. Use {name}.dequantize()."
        )
    factors, order = call.arrays[f"{name}.scales"], call.arrays.get(f"{name}.g_idx")
    check_packed(name, layout, words, factors)
    quantized = Quantized(layout, words, factors, order)
    multipliers = call.arrays.get(f"{name}.multipliers") if layout.kind else None
    return quantized.view, quantized, multipliers and Blocks(multipliers.transposed(), *BY_COLUMN)


@dataclass(frozen=True)
class Quantized:
    layout: Layout
    words: View
    factors: View
    order: View | None

    @property
    def view(self) -> View:
        """A stand-in that has B's shape, and strides that ask for no copy."""
        shape = self.layout.shape
        return self.words.reshaped(shape, (*(STAGE * x for x in dense_strides(shape[:-2])), 1, STAGE))

    @property
    def block(self) -> int:
        """The rows that share a scale, as a kernel is compiled for them."""
        return min(self.layout.group_size or STAGE, STAGE)

    @property
    def matrices(self) -> int:
        return math.prod(self.layout.shape[:-2])

    def dtype_beside(self, a: View) -> str:
        if self.layout.kind:
            return self.layout.kind
        if a.dtype not in (self.factors.dtype, *FP8):
            raise ArgumentTypeError(
                f"{a.name} is {a.dtype}, and {self.words.name} is quantized for {self.factors.dtype}. Convert {a.name},"
                " or make the weight again with dtype=."
            )
        if a.dtype in FP8 and self.layout.width > 4:
            raise ArgumentTypeError(f"{self.words.name} has codes of {self.layout.bits} bits, and fp8 takes 4 at most.")
        return f"int{self.layout.width}"

    def bind(self, planner: Planner, kernel: Kernel, parts: int, repeat: int = 1) -> Values:
        """Each matrix serves `repeat` batches in turn."""
        layout, columns = self.layout, self.layout.shape[-1]
        words, count, n = self.words, self.matrices, columns // parts
        factors = self.factors.reshaped(shape := (count, *layout.factors_shape[-3:]), dense_strides(shape))
        if not layout.slabs:  # the kernel reads a later stage, whose factors are out of bounds and so are zero
            words, count = planner.scratch("codes", (4 * columns * SLAB_WORDS,), (1,), "int32"), 1
            factors = planner.scratch("factors", (1, 1, 1, columns), (0, 0, 0, 1), factors.dtype)
        shift = 0 if not layout.slabs else 30 if layout.group_size is None else layout.group_size // 256
        values = named(
            WeightShape(0 if layout.kind else TERMS.index(layout.terms[0]), shift, columns, layout.slabs, repeat, count)
        )
        values |= named(FactorCounts(len(layout.terms), layout.factors_shape[-3]))
        for index, prefix in enumerate(B_PARTS[:parts]):
            part = factors.narrowed(-1, index * n, n)
            part = repack.packed_copy(planner, part) if part.misalignment else part
            values |= named(Codes(words._replace(offset=words.offset + index * n * SLAB_WORDS * 4)), prefix)
            if kernel.skeleton != HOPPER_SKELETON:
                values |= named(StridedFactors(part, *(x * part.size for x in part.strides[2::-1])), prefix)
            else:
                values |= named(MappedFactors(Mapped(part)), prefix)
        return values
