"""Any array with DLPack or the CUDA array interface. Both protocols order our stream after the producer's."""

import weakref
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver as cuda

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import dtype_name
from ..planning.views import dense_strides
from . import dlpack
from .base import Framework, Reading, Shape, not_on_gpu, reading

_LEGACY_STREAM = 1  # both protocols' name for stream 0
_CUDA_MEMORY = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


class Scratch:
    """Stream-ordered memory from the driver's pool."""

    def __init__(self, device: int, size: int, stream: int) -> None:
        with driver.on_device(device):
            self.address = int(driver.check(cuda.cuMemAllocAsync(size, stream), f"allocating {size:,} bytes"))
        weakref.finalize(self, self._free, device, self.address, stream)

    @staticmethod
    def _free(device: int, address: int, stream: int) -> None:
        with driver.on_device(device):
            cuda.cuMemFreeAsync(address, stream)


class Adapter(Framework):
    def read(self, value: Any, name: str, stream: int) -> Reading:
        by_dlpack = hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")
        if by_dlpack:
            kind, device = value.__dlpack_device__()
            if kind not in _CUDA_MEMORY:
                raise not_on_gpu(name, "the CPU" if kind in (1, 3) else f"DLPack device type {int(kind)}")
        elif hasattr(value, "__cuda_array_interface__"):
            driver.start()
            device = driver.current_device() or 0
        else:
            raise ArgumentTypeError(
                f"{name} must be an array on the GPU (torch, CuPy, JAX, DLPack or the CUDA array interface),"
                f" not {type(value).__name__}."
            )
        stream = stream or _LEGACY_STREAM
        try:
            with driver.on_device(device):
                if by_dlpack:
                    address, shape, strides, dtype, readonly = dlpack.read(value, stream)
                else:
                    address, shape, strides, dtype, readonly = _read_interface(value.__cuda_array_interface__, stream)
                    device = _device_of(address) if address else device
        except (BufferError, LookupError, ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"{name} cannot be read as an array: {error}") from error
        strides = dense_strides(shape) if strides is None else strides
        return reading(address, shape, strides, dtype_name(dtype), device, readonly)

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        raise ArgumentTypeError(
            f"a new {type(like).__name__} cannot be allocated here. Pass out=, {dtype} of shape {list(shape)}."
        )

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        scratch = Scratch(device, size, stream)
        return scratch, scratch.address


def _read_interface(interface: Mapping[str, Any], stream: int) -> dlpack.Exported:
    """Reads the CUDA array interface, and makes `stream` wait for the stream that it names."""
    import numpy

    if interface.get("mask") is not None:
        raise ValueError("it has a mask.")
    dtype, strides = numpy.dtype(interface["typestr"]), interface.get("strides")
    if strides is not None:
        if any(stride % dtype.itemsize for stride in strides):
            raise ValueError(f"strides of {list(strides)} bytes are not whole {dtype} elements.")
        strides = tuple(int(stride) // dtype.itemsize for stride in strides)
    if (producer := interface.get("stream")) not in (None, stream):
        doing = "waiting for an array's stream"
        event = driver.check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING), doing)
        try:
            driver.check(cuda.cuEventRecord(event, producer), doing)
            driver.check(cuda.cuStreamWaitEvent(stream, event, 0), doing)
        finally:
            cuda.cuEventDestroy(event)
    address, readonly = interface["data"]
    return dlpack.Exported(int(address), tuple(map(int, interface["shape"])), strides, str(dtype), bool(readonly))


def _device_of(address: int) -> int:
    status, device = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError("its address is not in the memory of a CUDA device.")
    return int(device)
