"""One call of a kernel on random data, into poisoned outputs, for `codegen verify`."""

import math
from collections.abc import Callable
from typing import Any

import numpy

from cutlass_codegen.runtime.formats import Format

from ..device_array import DeviceArray, DeviceWeight
from ..reference.estimate import Mismatch
from .calls import Array, Call
from .check import Check


class Trial:
    def __init__(self, call: Call, depth: int = 1) -> None:
        """A product over `depth` comes out near 1, unless it is of integers, which take their whole range."""
        self.random, self._call = numpy.random.default_rng(0), call
        first = next(iter(call.arrays.values()))
        self.arrays = {name: self._factor(x, first, depth) for name, x in call.arrays.items()}
        self._operands = {name: self._operand(x) for name, x in call.operands.items()}
        self.outputs = [DeviceArray.poisoned(call.out.shape, call.out.dtype)]

    def run(self, function: Callable[..., Any], **options: Any) -> list[numpy.ndarray]:
        """Returns the outputs, in float64."""
        out = tuple(self.outputs) if len(self.outputs) > 1 else self.outputs[0]
        function(*self.arrays.values(), out=out, operands=self._operands, **self._call.options | options)
        return [x.values() for x in self.outputs]

    def operands(self) -> dict[str, Any]:
        """For the reference."""
        return {name: x.values() if isinstance(x, DeviceArray) else x for name, x in self._operands.items()}

    def verdict(self, kernel: str, shape: str, worst: Mismatch, where: str = "") -> Check:
        if not all(x.guards_intact() for x in self.outputs):
            return Check(kernel, shape, math.inf, "memory outside the output was written")
        return Check(
            kernel, shape, worst.ratio, f"{list(worst.at)}{where}: {worst.got:.7g}, expected {worst.expected:.7g}"
        )

    def _factor(self, array: Array, first: Array, depth: int) -> DeviceArray | DeviceWeight:
        if array.group_size:
            return DeviceWeight.random(
                self.random, array.shape, Format(first.dtype, array.dtype, group=array.group_size)
            )
        if array.dtype == "int8":
            return DeviceArray(self.random.integers(-128, 128, array.shape), array.dtype, array.order)
        return DeviceArray(self.random.standard_normal(array.shape) / depth**0.25, array.dtype, array.order)

    def _operand(self, array: Array | None) -> DeviceArray | float:
        if array is None:
            return self.random.uniform(0.5, 2)
        drawn = self.random.standard_normal(array.shape)
        return DeviceArray(drawn > -1 if array.dtype == "bool" else drawn, array.dtype)
