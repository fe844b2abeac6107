"""Just enough of a GPU array for `codegen verify`, which must work with no array library installed."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy
from cuda.bindings import driver as cuda

from cutlass_codegen.runtime import QuantizedWeight, frameworks
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.dtypes import KNOWN_DTYPES, dtype_name
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.frameworks import foreign
from cutlass_codegen.runtime.frameworks.base import Reading, reading
from cutlass_codegen.runtime.quantized.layout import STAGE

from .calls import Array, poison_for
from .inputs import random_floats

_GUARD_BYTES = 4096
_POISON = 0xFF  # NaN in every floating-point format


class DeviceArray:
    """A copy of `values` on the current device, between two guards of poison."""

    def __init__(self, values: numpy.ndarray, dtype: str, order: str = "row") -> None:
        import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, and is slow to load)

        self.shape, self.dtype, self._transposed = values.shape, dtype, order == "col"
        stored = numpy.asarray(self._turn(values).astype(KNOWN_DTYPES[dtype].array_name), order="C")
        self._image = numpy.full(stored.nbytes + 2 * _GUARD_BYTES, _POISON, numpy.uint8)
        self._body = self._image[_GUARD_BYTES:-_GUARD_BYTES].view(stored.dtype).reshape(stored.shape)
        self._body[...] = stored
        device = driver.current_device() or 0
        self._memory = foreign.Scratch(device, self._image.nbytes, 0)
        driver.check(cuda.cuMemcpyHtoD(self._memory.address, self._image.ctypes.data, self._image.nbytes), "copying")
        self.address = self._memory.address + _GUARD_BYTES
        strides = tuple(stride // stored.itemsize for stride in self._turn(self._body).strides)
        self.reading = reading(self.address, values.shape, strides, dtype, device)

    def values(self) -> numpy.ndarray:
        """What the device holds now, in float64."""
        driver.check(cuda.cuMemcpyDtoH(self._image.ctypes.data, self._memory.address, self._image.nbytes), "running")
        return self._turn(self._body).astype(numpy.float64)

    def guards_intact(self) -> bool:
        """As of the last call of `values`."""
        return bool((self._image[:_GUARD_BYTES] == _POISON).all() and (self._image[-_GUARD_BYTES:] == _POISON).all())

    def _turn(self, array: numpy.ndarray) -> numpy.ndarray:
        return array.swapaxes(-1, -2) if self._transposed else array


class DeviceWeight(QuantizedWeight):
    """Random codes and factors. The terms, the groups and their order vary with the shape."""

    exact: numpy.ndarray

    @staticmethod
    def random(random: numpy.random.Generator, shape: Sequence[int], form: Format) -> "DeviceWeight":
        if form.float4:
            return DeviceWeight.of(
                random_floats(functools.partial(random.integers, dtype=numpy.int32), shape, form, shape[-2] ** -0.25)
            )
        (*batch, depth, columns), levels = shape, 2**form.b.bits
        vary = numpy.random.default_rng(list(shape))
        size = form.b.block if form.b.block != STAGE else (128, 256, None)[vary.integers(3)]
        groups = numpy.arange(depth) // (size or depth)
        factors = (*batch, groups[-1] + 1, columns)
        scales = random.uniform(1, 4, factors) / levels / depth**0.25
        terms = {
            "zeros": random.integers(levels, size=factors),
            "offsets": scales * levels * random.uniform(-1, 0, factors),
        }
        terms.pop(("zeros", "offsets", "")[vary.integers(3)], None)
        g_idx = random.permuted(numpy.broadcast_to(groups, shape[:-1]), axis=-1) if vary.integers(2) else None
        codes = random.integers(levels, size=shape, dtype=numpy.int32)
        dtype = ("fp16", "bf16")[vary.integers(2)] if form.nibbles else form.a.dtype
        host = QuantizedWeight.from_codes(
            codes, scales, bits=form.b.bits, group_size=size, g_idx=g_idx, dtype=dtype, **terms
        )
        return DeviceWeight.of(host)

    @staticmethod
    def of(host: QuantizedWeight) -> "DeviceWeight":
        held = host._words, host._factors, host._order, host._multipliers
        words, factors, order, multipliers = (x if x is None else DeviceArray(x, dtype_name(x.dtype)) for x in held)
        weight = DeviceWeight(words, factors, order, host._layout, multipliers)
        weight.exact = host.dequantize().astype(numpy.float64)
        return weight

    def values(self) -> numpy.ndarray:
        return self.exact


class DeviceArrays:
    """A backend of `Inputs`, which draws its numbers with NumPy."""

    def __init__(self) -> None:
        self._random = numpy.random.default_rng(1)

    def normal(self, array: Array) -> DeviceArray:
        return self.given(self._random.standard_normal(array.shape) * array.scale, array)

    def given(self, values: numpy.ndarray, array: Array) -> DeviceArray:
        return DeviceArray(values, array.dtype, array.order)

    def weight(self, array: Array, form: Format) -> DeviceWeight:
        return DeviceWeight.random(self._random, array.shape, form)

    def poisoned(self, array: Array) -> DeviceArray:
        return self.given(numpy.full(array.shape, poison_for(array.dtype)), array)

    def values(self, array: DeviceArray | DeviceWeight) -> numpy.ndarray:
        return array.values()


class _Adapter(foreign.Adapter):
    def read(self, value: Any, name: str, stream: int) -> Reading:
        described: Reading = value.reading
        return described


frameworks.register(DeviceArray, _Adapter())
