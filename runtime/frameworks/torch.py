"""torch tensors, read through their attributes, which is several times quicker than DLPack."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import DTYPES, dtype_name
from ..planning.views import ALIGNMENT, Layout, View
from .base import Framework, not_on_gpu

_DTYPES = {name: getattr(torch, dtype.array_name) for name, dtype in DTYPES.items()}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _public_current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)


class Adapter(Framework):
    has_current_stream = True

    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        addresses: list[Any] = []
        if signatures := self.read_alike((value,), type(value), addresses):
            return addresses[0], signatures[0]
        if not value.is_cuda:
            raise not_on_gpu(name, value.device)
        if value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} needs a gradient, and these kernels have no autograd. Use torch.no_grad() or .detach()."
            )
        if value.is_neg():
            raise ArgumentError(f"{name} is a lazily negated view. Call .resolve_neg() on it.")
        raise ArgumentTypeError(f"{name} must be a dense tensor with its own memory.")

    def read_alike(self, values: Sequence[Any], kind: type, addresses: list[Any]) -> tuple[Hashable, ...] | None:
        signatures: tuple[Hashable, ...] = ()
        try:
            for x in values:
                if type(x) is not kind and type(x) not in _PLAIN:
                    return None
                if not x.is_cuda or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                    return None
                address = x.data_ptr()
                if not address and x.numel():
                    return None
                addresses.append(address)
                signatures += ((x.shape, x.stride(), x.dtype, x.get_device(), address % ALIGNMENT),)
        except RuntimeError:  # sparse, nested or fake
            return None
        return signatures

    def layout(self, signature: Any) -> Layout:
        shape, strides, dtype, device, misalignment = signature
        return Layout(tuple(shape), strides, dtype_name(dtype), device, misalignment)

    def current_stream(self, array: Any) -> int:
        return _current_stream(array.get_device()) if array.is_cuda else 0

    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        return self._allocate(like.get_device(), out.shape, out.strides, _DTYPES[out.dtype], stream)

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        return self._allocate(device, (size,), (1,), torch.uint8, stream)

    def _allocate(
        self, device: int, shape: Sequence[int], strides: Sequence[int], dtype: Any, stream: int
    ) -> tuple[Any, int]:
        if stream == _current_stream(device):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:  # the allocator reuses a block on the stream that it was taken for
            cuda: Any = torch.cuda
            with cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)):
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor, tensor.data_ptr()
