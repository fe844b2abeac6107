"""CuPy arrays."""

import types
from collections.abc import Hashable
from typing import Any

import cupy
import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)

from ..core.errors import ArgumentError
from ..dtypes import DTYPES, dtype_name
from ..planning.views import ALIGNMENT, Layout, View
from .base import Framework


class Adapter(Framework):
    has_current_stream = True

    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        address = value.data.ptr
        return address, (value.shape, value.strides, value.dtype, value.data.device_id, address % ALIGNMENT)

    def layout(self, signature: Any) -> Layout:
        shape, strides, dtype, device, misalignment = signature
        if any(stride % dtype.itemsize for stride in strides):
            raise ArgumentError(f"strides of {list(strides)} bytes are not whole {dtype} elements.")
        strides = tuple(stride // dtype.itemsize for stride in strides)
        return Layout(shape, strides, dtype_name(dtype), device, misalignment)

    def current_stream(self, array: Any) -> int:
        return int(cupy.cuda.get_current_stream(array.data.device_id).ptr)

    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        array, address = self._allocate(like.data.device_id, out.shape, DTYPES[out.dtype].array_name, stream)
        if (strides := tuple(stride * out.size for stride in out.strides)) != array.strides and array.size:
            array = cupy.ndarray(out.shape, array.dtype, array.data, strides)
        return array, address

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        return self._allocate(device, (size,), "uint8", stream)

    def _allocate(self, device: int, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, int]:
        with cupy.cuda.Device(device):
            current = cupy.cuda.get_current_stream()
            with current if current.ptr == stream else _external(stream):  # the pool keeps blocks by stream
                array = cupy.empty(shape, dtype)
        return array, array.data.ptr


def _external(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    return cupy.cuda.ExternalStream(stream)
