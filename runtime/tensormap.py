"""TMA descriptors: encoded once for a plan, then only re-addressed."""

import ctypes

from cuda.bindings import driver as cuda

from . import driver
from .dtypes import DTYPES
from .errors import BundleError
from .manifest import Parameter
from .views import ALIGNMENT, View

_BYTES = 128
_MAX_STRIDE = 1 << 40
L2_PROMOTION = "L2_128B"
# Drivers up to 13.1 set a bit in the second word that is only safe if the tensor's first 128 KiB are mapped.
_LAST_FAULTY_DRIVER = 13010
_SAFE_BITS = (2**64 - 1) ^ (1 << 21)
_SAFE_BYTES = 128 * 1024


def addressable(view: View) -> bool:
    """Whether TMA can walk this view, whose last axis is the one read contiguously."""
    repeats_a_row = view.shape[-2] > 1 and view.strides[-2] == 0
    return view.aligned(ALIGNMENT) and not repeats_a_row and max(view.strides) * view.size < _MAX_STRIDE


class TensorMap:
    """One thread's descriptor of a view. Without a view it stays zero, and the kernel must not use it."""

    def __init__(self, parameter: Parameter, view: View | None) -> None:
        self._parameter, self._view = parameter, view
        self._memory = (ctypes.c_char * (2 * _BYTES))()
        self.pointer = -(-ctypes.addressof(self._memory) // _BYTES) * _BYTES
        self._map = cuda.CUtensorMap(_ptr=self.pointer)
        self._words = memoryview((ctypes.c_char * _BYTES).from_address(self.pointer)).cast("B").cast("Q")
        self._address: int | None = None
        self._unsafe = False

    def point_at(self, address: int) -> None:
        if address == self._address:  # a weight, say
            return
        if self._address is None:
            self._encode(address)
        elif status := cuda.cuTensorMapReplaceAddress(self._map, address)[0]:
            raise driver.failure(status, "addressing a tensor map")
        if self._unsafe:
            self._words[1] &= _SAFE_BITS
        self._address = address

    def _encode(self, address: int) -> None:
        parameter, view = self._parameter, self._view
        if not (view and parameter.box and parameter.dtype):
            raise BundleError(f"the manifest does not describe the tensor map '{parameter.name}'.")
        # An axis that repeats one element has extent 1; the kernel keeps its coordinate at 0.
        extents = [extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True)][::-1]
        strides = [stride * view.size or ALIGNMENT for stride in view.strides[-2::-1]]
        swizzle = f"{parameter.swizzle}B" if parameter.swizzle else "NONE"
        encoded = cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{DTYPES[parameter.dtype].array_name.upper()}"),
            len(extents),
            address,
            [cuda.cuuint64_t(extent) for extent in extents],
            [cuda.cuuint64_t(stride) for stride in strides],
            [cuda.cuuint32_t(extent) for extent in parameter.box],
            [cuda.cuuint32_t(1)] * len(extents),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{L2_PROMOTION}"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.pointer, driver.check(encoded, f"describing {view.name}").getPtr(), _BYTES)
        dense_bytes = extents[0] * view.size
        for extent, stride in zip(extents[1:], strides, strict=True):
            if stride != dense_bytes:
                break
            dense_bytes *= extent
        self._unsafe = driver.start() <= _LAST_FAULTY_DRIVER and dense_bytes < _SAFE_BYTES
