"""Checks a GEMM call, and declares its result."""

import itertools
from typing import NamedTuple

from ...core.errors import ArgumentError
from ...epilogue import EPILOGUE, Epilogue
from ...planning.call import Call, Operands
from ...planning.operation import DTypeLike
from ...planning.views import View, broadcasts_to
from ...product.addends import Addend, addends_of
from ...product.infer import asked_schedule, columns_of, infer_types, read_epilogue, wrong_shape
from ...product.outputs import Axes, Outputs, declare_outputs, with_indexed_operands
from ...product.scales import Blocks, blocks_of
from ...product.schedule import Choice
from ...product.spec import Types
from ...product.weights import Quantized, weight_of
from ...quantized.layout import Layout


class Options(NamedTuple):
    epilogue: str | None
    out_dtype: DTypeLike
    precision: str | None
    schedule: str | None
    splits: int | None
    packing: Layout | None  # of a quantized b
    a_block: tuple[int, ...] | None  # of a scaled a
    b_block: tuple[int, ...] | None


class Checked(NamedTuple):
    a: View  # [..., M, K]
    b: View  # [..., K, N]
    quantized: Quantized | None
    outputs: Outputs
    formula: Epilogue
    operands: Operands
    types: Types
    asked: Choice | None
    scales: tuple[Blocks | None, ...]
    addends: tuple[Addend, ...]


def infer(call: Call[Options]) -> Checked:
    options, a = call.options, call.arrays["a"]
    b, quantized, b_scales = weight_of(call, "b", options.packing, options.b_block)
    scales = blocks_of(call, "a", options.a_block, k_axis=-1), b_scales
    for view, letters in ((a, "[..., M, K]"), (b, "[..., K, N]")):
        if not view.shape:
            raise ArgumentError(f"{view.name} has shape [], and must be {letters} or [K].")
    addends = tuple(addends_of(call, a, b))
    # As in torch, a vector is one row of A or one column of B, and the result lacks that axis.
    has_m, has_n = len(a.shape) > 1, len(b.shape) > 1
    a, b = a if has_m else a.unsqueezed(0), b if has_n else b.unsqueezed(1)
    if a.shape[-1] != b.shape[-2]:
        hint = " For a weight stored as [N, K], pass its transpose." if a.shape[-1] == b.shape[-1] else ""
        raise ArgumentError(f"a is {list(a.shape)} and b is {list(b.shape)}, so they disagree about K.{hint}")
    formula = read_epilogue(call, EPILOGUE, options.epilogue)
    types = infer_types(call, a, quantized or b, formula, options.precision, options.out_dtype, scales)
    types = types._replace(addends=tuple(x.a.dtype for x in addends))

    def as_matrices(view: View) -> View:
        view = view if has_n else view.unsqueezed(-1)
        return view if has_m else view.unsqueezed(-2)

    batch, m, n = _batch(a, b, *(x for pair in addends for x in pair)), a.shape[-2], columns_of(b, b.shape[-1], formula)
    axes = Axes((*batch, m, n), len(batch), (*range(len(batch)), *[len(batch)] * has_m, *[len(batch) + 1] * has_n))
    outputs, operands = declare_outputs(call, formula, types, axes), with_indexed_operands(call.operands, formula, axes)
    wanted = {"element": batch + (m,) * has_m + (n,) * has_n, "row": (*batch, m), "column": (*batch, n)}
    for name, kind in formula.plain_arrays:
        if isinstance(operand := operands[name], View):
            _check_operand(operand, kind, wanted[kind])
            operands[name] = as_matrices(operand) if kind == "element" and operand.shape else operand
    asked = asked_schedule(options.schedule, options.splits)
    return Checked(a, b, quantized, outputs, formula, operands, types, asked, scales, addends)


def _batch(a: View, *others: View) -> tuple[int, ...]:
    batch = a.shape[:-2]
    for b in others:
        pairs = itertools.zip_longest(batch[::-1], b.shape[-3::-1])
        batch = tuple(x if y is None else y if x is None or x == 1 else x for x, y in pairs)[::-1]
        if not broadcasts_to(b.shape[:-2], batch):
            raise ArgumentError(
                f"a is {list(a.shape)} and {b.name} is {list(b.shape)}; their batch axes do not broadcast."
            )
    return batch


def _check_operand(operand: View, kind: str, wanted: tuple[int, ...]) -> None:
    """A vector's own axis must be whole, and any other may be broadcast."""
    if not broadcasts_to(operand.shape, wanted) or (kind != "element" and operand.shape[-1:] != wanted[-1:]):
        raise wrong_shape(operand, kind, wanted)
