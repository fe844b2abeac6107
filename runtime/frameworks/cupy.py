"""CuPy arrays."""

import types
from collections.abc import Sequence
from typing import Any

import cupy
import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)

from ..core.errors import ArgumentError
from ..dtypes import KNOWN_DTYPES, dtype_name
from ..planning.views import ALIGNMENT, Layout
from .base import Framework, Reading, Readings, Shape


class Adapter(Framework):
    has_current_stream = True

    def read(self, value: Any, name: str, stream: int) -> Reading:
        address = value.data.ptr
        return address, value.shape, value.strides, (value.dtype, value.data.device_id, address % ALIGNMENT)

    def read_all(self, values: Sequence[Any]) -> Readings | None:
        if any(type(x) is not cupy.ndarray for x in values):
            return None
        slots, shapes, strides, types = zip(*[self.read(x, "", 0) for x in values], strict=True)
        return [*slots], sum(zip(shapes, strides, strict=True), ()), types

    def layout(self, shape: Shape, strides: Shape, kind: Any) -> Layout:
        """CuPy's strides are in bytes."""
        dtype, device, misalignment = kind
        if any(stride % dtype.itemsize for stride in strides):
            raise ArgumentError(f"strides of {list(strides)} bytes are not whole {dtype} elements.")
        strides = tuple(stride // dtype.itemsize for stride in strides)
        return Layout(shape, strides, dtype_name(dtype), device, misalignment)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        array, address = self._allocate(device, shape, KNOWN_DTYPES[dtype].array_name, stream)
        if (strides := tuple(stride * array.itemsize for stride in strides)) != array.strides and array.size:
            array = cupy.ndarray(shape, array.dtype, array.data, strides)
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
