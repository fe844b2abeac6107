"""Random arguments for a call, in torch's tensors or in arrays that need no array library."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy

from cutlass_codegen.runtime.dtypes import SCALE_TYPES
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, Format
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.quantized.arrays import cast
from cutlass_codegen.runtime.quantized.float4 import Plain
from cutlass_codegen.runtime.quantized.weight import QuantizedWeight, of_floats
from cutlass_codegen.runtime.scaled import Scaled, scales_shape

from .calls import Array, Call
from .estimate import Mismatch, namespace, wide

_SCALED_SPREAD = 16.0  # of the values that have scales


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


def spread(scales: Any, shape: tuple[int, ...], block: tuple[int, ...]) -> Any:
    """Each element's scale."""
    xp = namespace(scales)
    rows, columns = (
        xp.arange(x, device=scales.device) // max(size, 1) * (size > 0)
        for x, size in zip(shape[-2:], block, strict=True)
    )
    return scales[..., rows[:, None], columns]


def random_floats(draw: Callable[..., Any], shape: Sequence[int], form: Format, scale: float) -> QuantizedWeight:
    """MXFP4 or NVFP4, whose elements spread about as far as `scale`. `draw(low, high, shape)` gives int32."""
    (*batch, depth, columns), kind = shape, form.b.dtype
    codes, groups = draw(0, 16, tuple(shape)), (*batch, ceil_div(depth, FLOAT4_GROUPS[kind]), columns)
    if kind == "mxfp4":
        return of_floats(Plain(kind, codes, draw(-4, 0, groups) + 127 + round(math.log2(scale))))
    multipliers = cast(draw(4, 12, (*batch, columns)), "fp32") * (scale / 2048)
    return of_floats(Plain(kind, codes, draw(0, 127, groups), multipliers))


class Inputs:
    def __init__(self, call: Call, backend: Backend, seed: int = 0) -> None:
        self.call, self._backend, self._random = call, backend, numpy.random.default_rng(seed)
        self.arrays = [self.make(array, whole_range=True) for array in call.arrays.values()]
        self.operands = {
            name: self.make(array) if array else self._random.uniform(0.5, 2) for name, array in call.operands.items()
        }
        self.poison()
        for name, values in call.derive(self.values()).items() if call.derive else ():
            self.arrays[[*call.arrays].index(name)] = backend.given(values, call.arrays[name])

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
        def read(array: Any) -> Any:
            if not isinstance(array, Scaled):
                return self._backend.values(array)
            return spread(wide(read(array.scales)), array.shape, array.block) * wide(read(array.values))

        operands = {name: x if isinstance(x, float) else read(x) for name, x in self.operands.items()}
        return Values(self.call, [*map(read, self.arrays)], operands, [*map(read, self.outputs)])

    def make(self, array: Array, whole_range: bool = False) -> Any:
        if array.block:
            beside = next(iter(self.call.arrays.values())).dtype
            return self._backend.weight(array, Format.of(beside, array.dtype, block=array.block))
        if array.scales:
            return self._scaled(array, array.scales)
        if array.draw:
            return self._backend.given(numpy.asarray(array.draw(self._random)), array)
        if array.dtype == "bool":
            return self._backend.given(self._random.random(array.shape) < 0.84, array)
        if array.dtype == "int8" and whole_range:
            return self._backend.given(self._random.integers(-128, 128, array.shape, numpy.int8), array)
        return self._backend.normal(array)

    def _scaled(self, array: Array, block: tuple[int, ...]) -> Scaled:
        """The scales' type and order vary with the shape, and their sizes by a factor of 16."""
        vary, shape = numpy.random.default_rng(list(array.shape)), scales_shape(array.shape, block)
        dtype = self.call.spec.get("scale_dtype") or SCALE_TYPES[vary.integers(len(SCALE_TYPES))]
        exponents = self._random.uniform(-2.5, 1.5, shape) + math.log2(array.scale / _SCALED_SPREAD)
        scales = Array(
            shape, dtype, array.order if "scale_dtype" in self.call.spec else ("row", "col")[vary.integers(2)]
        )
        values = self.make(array._replace(scales=None, scale=_SCALED_SPREAD))
        return Scaled(
            values, self._backend.given(2 ** (exponents.round() if dtype == "e8m0" else exponents), scales), block
        )
