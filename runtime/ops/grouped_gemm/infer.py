"""Checks a product whose rows fall into groups."""

import math
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...epilogue import ANY, EPILOGUE, Epilogue
from ...planning.call import Call, Operands
from ...planning.operation import DTypeLike
from ...planning.views import View, broadcasts_to
from ...product.infer import columns_of, infer_types, read_epilogue, wrong_shape
from ...product.outputs import Axes, Outputs, declare_outputs, with_indexed_operands
from ...product.scales import Blocks, blocks_of
from ...product.spec import Types
from ...product.weights import Quantized, weight_of
from ...quantized.layout import Layout

MAX_GROUPS = 4095
GROUPED = ANY._replace(reserved=(*EPILOGUE.reserved, "e", "activation"))


class Options(NamedTuple):
    epilogue: str | None
    out_dtype: DTypeLike
    precision: str | None
    packing: Layout | None  # of a quantized w
    x_block: tuple[int, ...] | None  # of a scaled x
    w_block: tuple[int, ...] | None


class Product(NamedTuple):
    """What is known before the rows are routed."""

    shape: tuple[int, ...]  # of the output
    w: View  # [E, K, N]
    quantized: Quantized | None
    formula: Epilogue
    operands: Operands
    types: Types
    routed: bool  # the rows come in any order, and are sorted by expert on the device
    scales: tuple[Blocks | None, ...]  # of x and of w

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Alone(NamedTuple):
    """A call of one product."""

    product: Product
    x: View
    indices: View  # where each group ends, or each token's experts
    outputs: Outputs
    picks: int = 1  # the experts of a token
    repeats: int = 1  # the rows of a token


def check_indices(indices: View) -> View:
    if indices.dtype not in ("int32", "int64"):
        raise ArgumentTypeError(f"{indices.name} must be int32 or int64, not {indices.dtype}.")
    return indices


def infer_product(
    call: Call[Any], options: Options, x: View, weight: str, leading: tuple[int, ...], routed: bool
) -> Product:
    """`x` times the call's array of the name `weight`, for an output with these `leading` axes."""
    w, quantized, w_scales = weight_of(call, weight, options.packing, options.w_block)
    x_scales = blocks_of(call, x.name, options.x_block, k_axis=-1)
    if x_scales and x_scales.extent > 1 and len(x.shape) > 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, so its blocks must be single rows, or all of them.")
    if len(w.shape) != 3 or not 1 <= w.shape[0] <= MAX_GROUPS:
        raise ArgumentError(
            f"{w.name} has shape {list(w.shape)}, and must be [E, K, N] with E from 1 to {MAX_GROUPS:,}."
        )
    if x.shape[-1] != w.shape[1]:
        hint = " For weights stored as [E, N, K], pass their transpose." * (x.shape[-1] == w.shape[2])
        raise ArgumentError(
            f"{x.name} is {list(x.shape)} and {w.name} is {list(w.shape)}, so they disagree about K.{hint}"
        )
    formula = read_epilogue(call, GROUPED, options.epilogue)
    shape = (*leading, columns_of(w, w.shape[2], formula))
    types = infer_types(call, x, quantized or w, formula, options.precision, options.out_dtype, (x_scales, w_scales))
    operands = with_indexed_operands(call.operands, formula, _axes(shape))
    return Product(shape, w, quantized, formula, operands, types, routed, (x_scales, w_scales))


def infer_alone(call: Call[Any], product: Product, x: View, indices: View) -> Alone:
    check_operands(product)
    return Alone(product, x, indices, declare_outputs(call, product.formula, product.types, _axes(product.shape)))


def _axes(shape: tuple[int, ...]) -> Axes:
    return Axes(shape, 0, tuple(range(len(shape))))


def check_operands(product: Product) -> None:
    groups, shape = product.w.shape[0], product.shape
    exact = {"column": shape[-1:], "group": (groups,), "group_column": (groups, shape[-1])}
    for name, kind in product.formula.plain_arrays:
        if isinstance(operand := product.operands[name], View):
            wanted = exact.get(kind, shape if kind == "element" else shape[:-1])
            if not (operand.shape == wanted if kind in exact else broadcasts_to(operand.shape, wanted)):
                raise wrong_shape(operand, kind, wanted)
