"""The gradients of a matrix product: the epilogue's derivative, and then a product for each of A and B."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from ...epilogue import ANY, parse
from ...ops.gemm import OPERATION
from ...product import addends
from ...product.weights import other_arrays
from . import steps
from .quantized import dequantized
from .record import Record, Shape

_AXES = {"element": "mn", "block": "mn", "row": "m", "column": "n", "device_scalar": ""}
_PAIRS = ("_a", "_b"), *addends.NAMES


def inputs_read(wanted: Collection[str]) -> Collection[str]:
    partners = [other for pair in _PAIRS for own, other in (pair, pair[::-1]) if own in wanted]
    return [*partners, *other_arrays("a", "b") * ("_a" in wanted)]


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    a, packing, wanted = record.shapes["_a"], record.options.packing, record.wanted
    b = record.shapes["_b"]._replace(sizes=packing.shape) if packing else record.shapes["_b"]
    lacking = "m" * (len(a.sizes) == 1) + "n" * (len(b.sizes) == 1)  # a vector leaves the outputs without its axis
    factors = {name: record.shapes[name] for pair in _PAIRS for name in pair if name in record.shapes} | {"_b": b}
    batch = torch.broadcast_shapes(*(x.sizes[:-2] for x in factors.values()))
    m, n = 1 if "m" in lacking else a.sizes[-2], 1 if "n" in lacking else b.sizes[-1] // record.program.sums

    kinds, arrays = dict(record.program.operands), dict(record.inputs)
    elements = [name for name in record.shapes if kinds.get(name) == "element" and record.shapes[name].sizes]
    arrays |= {name: _with_axes(arrays[name], "mn", lacking) for name in elements if name in arrays}
    for name, (output, array) in record.results.items():
        statement = parse(record.derivative.forward, ANY).outputs[output]
        arrays[name] = steps.as_operand(_with_axes(array, _AXES[statement.kind], lacking), statement, n)
    like = next(iter(record.results.values()))[1].new_empty(0, dtype=a.dtype)
    sums, found = steps.run(kernels, record, arrays, (*batch, m, n), like, of_sums=bool(wanted & factors.keys()))
    found |= {name: _without_axes(found[name], lacking) for name in elements if name in found}

    for rows, columns in (pair for pair in _PAIRS if wanted & {*pair}):
        own = sums.to(factors[rows].dtype)
        multiply = functools.partial(
            kernels.gemm, precision=record.options.precision if rows == "_a" else None, sms=record.sms
        )
        if rows in wanted:
            right = (
                dequantized(kernels, OPERATION, record, like) if packing and rows == "_a" else record.inputs[columns]
            )
            gradient = _laid_out_as(factors[rows], multiply, own, right[None] if "n" in lacking else right.mT)
            found[rows] = gradient.squeeze(-2) if "m" in lacking else gradient
        if columns in wanted:
            left, weight = record.inputs[rows][None] if "m" in lacking else record.inputs[rows], factors[columns]
            if math.prod(weight.sizes[:-2]) == 1:  # all the batches' rows make one sum
                left, own = left.expand(*batch, -1, -1).flatten(0, -2), own.flatten(0, -2)
            gradient = _laid_out_as(weight, multiply, left.mT, own)
            gradient = gradient[(None,) * (len(weight.sizes) - gradient.ndim)]
            found[columns] = gradient.squeeze(-1) if "n" in lacking else gradient
    return found


def _laid_out_as(array: Shape, multiply: Callable[..., Any], left: Any, right: Any) -> Any:
    """So the gradient of `weight.T` is dense as `weight` is, and autograd need not copy it."""
    column_major = len(array.sizes) > 1 and array.strides[-2] == 1 and array.strides[-1] != 1
    return multiply(right.mT, left.mT).mT if column_major else multiply(left, right)


def _with_axes(array: Any, axes: str, lacking: str) -> Any:
    """`axes` are those of `m` and `n` that it would end with, if the product lacked none."""
    for place, axis in enumerate(reversed(axes)):
        array = array.unsqueeze(-1 - place) if axis in lacking else array
    return array


def _without_axes(matrices: Any, lacking: str) -> Any:
    return matrices.squeeze(tuple(place for place, axis in ((-2, "m"), (-1, "n")) if axis in lacking))
