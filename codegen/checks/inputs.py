"""Random arguments for a call, in torch's tensors or in arrays that need no array library."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy

from cutlass_codegen.runtime.formats import Format

from .calls import Array, Call
from .estimate import Mismatch


class Backend(Protocol):
    """A kind of array on the GPU."""

    def normal(self, array: Array) -> Any: ...

    def given(self, values: numpy.ndarray, array: Array) -> Any: ...

    def weight(self, array: Array, form: Format) -> Any:
        """A `QuantizedWeight`."""

    def poisoned(self, array: Array) -> Any: ...

    def values(self, array: Any) -> Any:
        """What one of these holds, as a reference takes it."""


class Values(NamedTuple):
    """A call that has run, with NumPy's arrays or torch's in place of its descriptions."""

    call: Call
    arrays: list[Any]
    operands: dict[str, Any]
    outputs: list[Any]


# Finds the element of a call's outputs that is furthest from float64, and says where it is.
Comparison = Callable[[Values], tuple[Mismatch, str]]


class Inputs:
    def __init__(self, call: Call, backend: Backend, seed: int = 0) -> None:
        self.call, self._backend, self._random = call, backend, numpy.random.default_rng(seed)
        self.arrays = [self.make(array, whole_range=True) for array in call.arrays.values()]
        self.operands = {
            name: self.make(array) if array else self._random.uniform(0.5, 2) for name, array in call.operands.items()
        }
        self.poison()

    @property
    def read_bytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in (*self.arrays, *self.operands.values()))

    def poison(self) -> None:
        """Makes new outputs."""
        self.outputs = [self._backend.poisoned(array) for array in self.call.outputs.values()]

    def run(self, function: Callable[..., Any], **options: Any) -> Any:
        out = (
            self.outputs[0]
            if [*self.call.outputs] == ["out"]
            else dict(zip(self.call.outputs, self.outputs, strict=True))
        )
        return function(*self.arrays, out=out, operands=self.operands, **self.call.options | options)

    def values(self) -> Values:
        read = self._backend.values
        operands = {name: x if isinstance(x, float) else read(x) for name, x in self.operands.items()}
        return Values(self.call, [*map(read, self.arrays)], operands, [*map(read, self.outputs)])

    def make(self, array: Array, whole_range: bool = False) -> Any:
        if array.block:
            beside = next(iter(self.call.arrays.values())).dtype
            return self._backend.weight(array, Format.of(beside, array.dtype, block=array.block))
        if array.draw:
            return self._backend.given(numpy.asarray(array.draw(self._random)), array)
        if array.dtype == "bool":
            return self._backend.given(self._random.random(array.shape) < 0.84, array)
        if array.dtype == "int8" and whole_range:
            return self._backend.given(self._random.integers(-128, 128, array.shape, numpy.int8), array)
        return self._backend.normal(array)
