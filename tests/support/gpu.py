"""Random tensors, poisoned outputs and the float64 comparison."""

import math

from runtime import epilogue as language
from runtime.dtypes import DTYPES, dtype_name
from runtime.formats import Format

from . import reference

GUARD = 64


def randn(*shape, dtype="bf16", order="row", scale=1.0):
    import torch

    if order == "col":
        return randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype, scale=scale).mT
    return (torch.randn(shape, device="cuda") * scale).to(getattr(torch, DTYPES[dtype].array_name))


def poisoned(*shape, dtype="bf16"):
    """A NaN output, and the buffer that holds it between two guard bands."""
    buffer = randn(math.prod(shape) + 2 * GUARD, dtype=dtype).fill_(math.nan)
    return buffer[GUARD:-GUARD].view(shape), buffer


def assert_matches(got, a, b, epilogue=None, precision=None, **operands):
    import torch

    wide = {name: x.double() if isinstance(x, torch.Tensor) else x for name, x in operands.items()}
    dtype = dtype_name(got.dtype)
    form = Format.of(dtype_name(a.dtype), dtype_name(b.dtype), precision)
    expected = reference.gemm(a.double(), b.double(), language.parse(epilogue), wide, dtype, form)
    assert got.shape == expected.value.shape
    worst = reference.worst(got.double(), expected, dtype)
    assert worst.ratio <= 1, f"{list(a.shape)} x {list(b.shape)}: {worst}"
