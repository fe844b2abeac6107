"""Random tensors for a call, and the nearest thing to it that torch has."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime import QuantizedWeight
from cutlass_codegen.runtime.dtypes import ALL_DTYPES

from ..bench.quantized import random_weight
from ..ops.calls import Array, Call


class Inputs:
    def __init__(self, op: str, call: Call) -> None:
        self._op, self._options = op, call.options
        first = next(iter(call.arrays.values()))
        scale = 1.0 if op == "attention" else first.shape[-1] ** -0.25
        self.arrays = [_random(array, first, scale, name) for name, array in call.arrays.items()]
        self.operands = {name: _random(x, first, 1.0) if x else 0.5 for name, x in call.operands.items()}
        self.out = _random(call.out, first, 1.0)

    @property
    def read_bytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def run(self, function: Callable[..., Any], **options: Any) -> Any:
        return function(*self.arrays, out=self.out, operands=self.operands, **self._options, **options)

    def result(self, function: Callable[..., Any], **options: Any) -> Any:
        self.out.fill_(math.nan if self.out.is_floating_point() else -77)
        return self.run(function, **options).to(torch.float32, copy=True)

    @functools.cached_property
    def peer(self) -> Callable[[], Any]:
        """Without our epilogue or score. It raises RuntimeError where torch has nothing for these arrays."""
        x, w, *rest = (x.dequantize() if isinstance(x, QuantizedWeight) else x for x in self.arrays)
        functional = torch.nn.functional
        if self._op == "attention":
            options = {
                "is_causal": bool(self._options["causal"]) and x.shape[2] > 1,
                "enable_gqa": x.shape[1] != w.shape[1],
            }
            return functools.partial(functional.scaled_dot_product_attention, x, w, *rest, **options)
        if self._op == "conv2d":
            return functools.partial(functional.conv2d, *(y.permute(0, 3, 1, 2) for y in (x, w)), **self._options)
        if self._op == "gemm":
            return functools.partial(torch.matmul, x, w)
        if self._op == "grouped_gemm" and x.dtype == torch.bfloat16:
            return functools.partial(torch._grouped_mm, x, w, offs=rest[0])
        raise RuntimeError("torch has no such kernel.")


def _random(array: Array, first: Array, scale: float, name: str = "") -> Any:
    shape, device = array.shape, "cuda"
    if array.group_size:
        return random_weight(shape, int(array.dtype.removeprefix("int")), array.group_size, first.dtype, scale)
    if array.order == "col":
        return _random(array._replace(shape=(*shape[:-2], shape[-1], shape[-2]), order="row"), first, scale).mT
    if name == "ends":
        return torch.randint(shape[0], first.shape[:1], device=device).bincount(minlength=shape[0]).cumsum(0).int()
    dtype = getattr(torch, ALL_DTYPES[array.dtype].array_name)
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).mul_(scale).to(dtype)
    return torch.randint(*((0, array.groups) if array.groups else (-100, 100)), shape, device=device).to(dtype)
