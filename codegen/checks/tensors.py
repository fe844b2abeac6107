"""Random tensors of torch, for the commands that time kernels. Importing this imports torch."""

import functools
from typing import Any

import numpy
import torch

from cutlass_codegen.runtime.dtypes import KNOWN_DTYPES
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.quantized.weight import QuantizedWeight

from .calls import Array, poison_for
from .inputs import random_floats


class Tensors:
    """A backend of `Inputs`. Large arrays are drawn on the GPU."""

    def normal(self, array: Array) -> Any:
        return _stored(torch.randn(array.shape, device="cuda").mul_(array.scale), array)

    def given(self, values: numpy.ndarray, array: Array) -> Any:
        return _stored(torch.from_numpy(values).cuda(), array)

    def weight(self, array: Array, form: Format) -> QuantizedWeight:
        if form.float4:
            draw = functools.partial(torch.randint, dtype=torch.int32, device="cuda")
            return random_floats(draw, array.shape, form, array.scale)
        return random_weight(
            array.shape, form.b.bits, array.block or 0, "bf16" if form.nibbles else form.a.dtype, array.scale
        )

    def poisoned(self, array: Array) -> Any:
        return torch.full(array.shape, poison_for(array.dtype), dtype=_dtype(array), device="cuda")

    def values(self, array: Any) -> Any:
        return array.dequantize() if isinstance(array, QuantizedWeight) else array


def random_weight(shape: tuple[int, ...], bits: int, group_size: int, dtype: str, scale: float) -> QuantizedWeight:
    """Its elements spread about as far as `scale`."""
    levels, factors = 2**bits, (*shape[:-2], ceil_div(shape[-2], group_size), shape[-1])
    codes = torch.randint(levels, shape, dtype=torch.int32, device="cuda")
    scales = (3 + torch.rand(factors, device="cuda")) / levels * scale
    offsets = scales * (1 - levels) / 2
    return QuantizedWeight.from_codes(codes, scales, offsets=offsets, bits=bits, group_size=group_size, dtype=dtype)


def _stored(values: Any, array: Array) -> Any:
    values = values.to(_dtype(array))
    return values.mT.contiguous().mT if array.order == "col" else values


def _dtype(array: Array) -> Any:
    return getattr(torch, KNOWN_DTYPES[array.dtype].array_name)
