"""TMA descriptors: encoded once for a plan, then only re-addressed."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from ..core import driver
from ..core.errors import BundleError
from ..core.manifest import Parameter
from .views import ALIGNMENT, View

# TMA rounds what it loads as tf32, and only copies the rest.
_TYPES = {"fp16": "FLOAT16", "bf16": "BFLOAT16", "fp32": "FLOAT32", "tf32": "TFLOAT32", "int32": "INT32"}
_TYPES |= dict.fromkeys(("e4m3", "e5m2", "int8"), "UINT8")
_BYTES = 128
_MAX_STRIDE = 1 << 40
_ALL_BITS = 2**64 - 1
_PROBE_BITS = 2**40 - ALIGNMENT
# Drivers up to 13.1 set a bit in the second word that is only safe if the tensor's first 128 KiB are mapped.
_LAST_FAULTY_DRIVER = 13010
_UNSAFE_BIT = 1 << 21
_SAFE_BYTES = 128 * 1024


def addressable(view: View) -> bool:
    """Whether TMA can walk this view, whose last axis is the one read contiguously."""
    repeats_a_row = view.shape[-2] > 1 and view.strides[-2] == 0
    return view.aligned(ALIGNMENT) and not repeats_a_row and max(view.strides) * view.size < _MAX_STRIDE


class Im2col(NamedTuple):
    """The pixels that TMA walks. Each pair is along the width, and then along the height."""

    lower: Sequence[int]  # from the image's first pixel to the walk's
    upper: Sequence[int]  # and from its last to the furthest that the walk may reach
    strides: Sequence[int]

    def fits(self, span: int) -> bool:
        """`span` is the filter's."""
        return all(-128 <= x < 128 for x in (*self.lower, *self.upper)) and max(self.strides) <= 8 and span <= 256


class Description(NamedTuple):
    """What the driver encodes. Lists start with the innermost axis, and strings name its constants."""

    dtype: str
    swizzle: str
    promotion: str
    small: bool  # it does not start with enough dense bytes for the unsafe bit
    extents: list[int]
    strides: list[int]  # in bytes, from the second axis on
    box: tuple[int, ...]


def describe(parameter: Parameter, view: View) -> Description:
    if not (parameter.box and parameter.dtype and parameter.dtype in _TYPES):
        raise BundleError(f"the manifest does not describe the tensor map '{parameter.name}'.")
    # An axis that repeats one element has extent 1; the kernel keeps its coordinate at 0.
    extents = [extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True)][::-1]
    strides = [stride * view.size or ALIGNMENT for stride in view.strides[-2::-1]]
    # Fetching a second line ahead helps a stream from memory, unless rows already straddle lines.
    promotion = 256 if strides[0] % 256 == 0 else 128
    return Description(
        f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[parameter.dtype]}",
        f"CU_TENSOR_MAP_SWIZZLE_{f'{parameter.swizzle}B' if parameter.swizzle else 'NONE'}",
        f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B",
        _dense_bytes(extents, strides, view.size) < _SAFE_BYTES,
        extents,
        strides,
        parameter.box,
    )


class TensorMap:
    """One thread's descriptor. Until it is encoded it is zero, and the kernel must not use it."""

    def __init__(self) -> None:
        self._memory = (ctypes.c_char * (2 * _BYTES))()
        self.pointer = -(-ctypes.addressof(self._memory) // _BYTES) * _BYTES
        self._map = cuda.CUtensorMap(_ptr=self.pointer)
        self._words = (ctypes.c_uint64 * (_BYTES // 8)).from_address(self.pointer)
        self._mask = _ALL_BITS

    def encode(self, parameter: Parameter, view: View, address: int, walk: Im2col | None = None) -> Any:
        """Returns a cell whose `value` is the descriptor's address, for later calls to set."""
        dtype, swizzle, promotion, small, extents, strides, sides = describe(parameter, view)
        box = (walk.lower, walk.upper, *sides[:2]) if walk else ([*map(cuda.cuuint32_t, sides)],)
        encoded = (cuda.cuTensorMapEncodeIm2col if walk else cuda.cuTensorMapEncodeTiled)(
            getattr(cuda.CUtensorMapDataType, dtype),
            len(extents),
            address,
            [cuda.cuuint64_t(extent) for extent in extents],
            [cuda.cuuint64_t(stride) for stride in strides],
            *box,
            [cuda.cuuint32_t(step) for step in ((1, *walk.strides, 1) if walk else [1] * len(extents))],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, swizzle),
            getattr(cuda.CUtensorMapL2promotion, promotion),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.pointer, driver.check(encoded, f"describing {view.name}").getPtr(), _BYTES)

        # The format is opaque, so ask the driver what re-addressing does. If that only writes the first word, a call
        # can do the same in a tenth of the time.
        before = self._words[:]
        self.value = other = address ^ _PROBE_BITS
        plain = before[0] == address and self._words[:] == [other, *before[1:]]
        if driver.start() <= _LAST_FAULTY_DRIVER and small:
            self._mask = _ALL_BITS ^ _UNSAFE_BIT
        self.value = address
        return ctypes.c_uint64.from_address(self.pointer) if plain else self

    @property
    def value(self) -> int:
        return int(self._words[0])

    @value.setter
    def value(self, address: int) -> None:
        driver.check(cuda.cuTensorMapReplaceAddress(self._map, address), "addressing a tensor map")
        self._words[1] &= self._mask


def _dense_bytes(extents: Sequence[int], strides: Sequence[int], size: int) -> int:
    """How many bytes the tensor covers from its start, up to its first gap."""
    covered = extents[0] * size
    for stride, extent in sorted(axis for axis in zip(strides, extents[1:], strict=True) if axis[1] > 1):
        if stride != covered:
            break
        covered *= extent
    return covered
