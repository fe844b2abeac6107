"""Any array with DLPack or the CUDA array interface. Both protocols order our stream after the producer's."""

import weakref
from collections.abc import Hashable
from typing import Any

from cuda.bindings import driver as cuda

from .. import driver
from ..dtypes import dtype_name
from ..errors import ArgumentError, ArgumentTypeError
from ..views import ALIGNMENT, Layout, View, dense_strides
from .base import Framework, not_on_gpu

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
    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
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
        from cuda.core.utils import StridedMemoryView  # takes a second to import

        try:
            with driver.on_device(device):
                view = StridedMemoryView.from_any_interface(value, stream or _LEGACY_STREAM)
            shape, strides, dtype = tuple(view.shape), view.strides, dtype_name(view.dtype)
        except (BufferError, ValueError, TypeError, RuntimeError, NotImplementedError) as error:
            raise ArgumentError(f"{name} cannot be read as an array: {error}") from error
        strides = dense_strides(shape) if strides is None else tuple(strides)
        device = view.device_id if view.ptr else device
        return view.ptr, Layout(shape, strides, dtype, device, view.ptr % ALIGNMENT, bool(view.readonly))

    def layout(self, signature: Any) -> Layout:
        layout: Layout = signature
        return layout

    def current_stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        raise ArgumentTypeError(
            f"a new {type(like).__name__} cannot be allocated here. Pass out=, {out.dtype} of shape {list(out.shape)}."
        )

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        scratch = Scratch(device, size, stream)
        return scratch, scratch.address
