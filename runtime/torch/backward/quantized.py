"""A quantized weight as the dense array that the activations' gradient is multiplied by."""

from typing import Any

from ...planning.operation import Operation
from ...product.derivatives import IDENTITY
from ...product.weights import other_arrays
from .record import Record


def dequantized(kernels: Any, op: Operation, record: Record, like: Any, *routing: Any) -> Any:
    """As its product with an identity matrix, which gives the very numbers that the forward pass multiplied by."""
    empty = like.new_empty((record.options.packing.shape[-2], 0))
    arrays = kernels.gemm(empty, empty.T, epilogue=IDENTITY, sms=record.sms), record.inputs[f"_{op.arrays[1]}"]
    options = record.options._replace(epilogue=None, out_dtype=None)
    others = {name: x for name, x in record.inputs.items() if name in other_arrays(*op.arrays[:2])}
    return kernels._call(op, None, options, (*arrays, *routing), None, others, None, None, record.sms)
