"""torch tensors, read through their attributes, which is several times quicker than DLPack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import KNOWN_DTYPES, dtype_name
from ..planning.views import ALIGNMENT, Layout
from .base import Framework, Reading, Readings, Recogniser, Shape, not_on_gpu

_DTYPES = {name: getattr(torch, dtype.array_name, None) for name, dtype in KNOWN_DTYPES.items()}
_Parameter, _profiler = torch.nn.Parameter, torch.autograd.profiler


def _public_current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
_has_function_mode, _jit_trace = torch._C._is_torch_function_mode_enabled, torch._C._get_tracing_state
_dispatch_modes = torch._C._len_torch_dispatch_stack
_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def is_recording() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or a tool that is built on them is making a graph of torch's operations."""
    if _dispatch_modes() or _has_function_mode():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        return get_proxy_mode() is not None or _jit_trace() is not None
    return _jit_trace() is not None


class Adapter(Framework):
    has_current_stream = True
    current_stream = staticmethod(_current_stream)
    note_written = staticmethod(torch._C._increment_version)

    def read(self, value: Any, name: str, stream: int) -> Reading:
        if is_recording():
            raise ArgumentError("torch is tracing, and its graph would lack this call. Use runtime.torch.wrap.")
        if forward_ad.unpack_dual(value).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, and these kernels have no forward-mode autograd.")
        if not value.is_cuda:
            raise not_on_gpu(name, value.device)
        if value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} needs a gradient, and a plain library has no autograd. Use runtime.torch.wrap, torch.no_grad()"
                " or .detach()."
            )
        if value.is_neg():
            raise ArgumentError(f"{name} is a lazily negated view. Call .resolve_neg() on it.")
        if not (readings := self.read_all((value,), type(value), checked=True)):
            raise ArgumentTypeError(f"{name} must be a dense tensor with its own memory.")
        (address,), (shape, strides), (kind,) = readings
        return address, shape, strides, kind

    def read_all(self, values: Sequence[Any], plain: type = torch.Tensor, checked: bool = False) -> Readings | None:
        """A tensor on the CPU gets through with the device -1, for which there is never a plan."""
        if (forward_ad._current_level >= 0 or is_recording()) and not checked:
            return None
        slots: list[Any] = []
        sizes: tuple[Any, ...] = ()
        types: tuple[Any, ...] = ()
        try:
            for x in values:
                if type(x) is plain or type(x) is _Parameter:
                    address = x.data_ptr()
                    if x.is_neg() or (x.requires_grad and torch.is_grad_enabled()) or (not address and x.numel()):
                        return None
                    slots.append(address)
                    sizes += x.shape, x.stride()
                    types += ((x.dtype, x.get_device(), address % ALIGNMENT),)
                elif type(x) is float:
                    slots.append(x)
                    sizes += (), ()
                    types += (None,)
                else:
                    return None
        except RuntimeError:  # sparse, nested or fake
            return None
        return slots, sizes, types

    def recogniser(self, values: Sequence[Any]) -> Recogniser | None:
        """torch's own guard, which it runs before a compiled graph, compares many tensors in one call.

        It covers their classes, sizes, strides, types and devices, and whether they are negated views, need
        gradients or are seen by most tracers. We add the rest, and take only distinct arrays that start on 16 bytes.
        """
        numbers = [type(x) is float for x in values]
        tensors = [x for x in values if type(x) is not float]
        if not (_Guards and self.read_all(values)) or _dispatch_modes():
            return None
        alike = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        needs_gradient = any(x.requires_grad for x in tensors)

        def addresses_of(given: Sequence[Any]) -> list[Any] | None:
            if _dispatch_modes() or forward_ad._current_level >= 0 or (needs_gradient and torch.is_grad_enabled()):
                return None
            addresses = []
            try:  # first, because the guard aborts the process if a tensor has no strides
                for x in given:
                    if x.is_nested or not (address := x.data_ptr()) or address % ALIGNMENT:
                        return None
                    addresses.append(address)
            except (AttributeError, RuntimeError):
                return None
            return addresses if alike(*given) else None

        def slots_of(given: Sequence[Any]) -> list[Any] | None:
            if [type(x) is float for x in given] != numbers:
                return None
            addresses = addresses_of([x for x in given if type(x) is not float])
            return addresses and [x if type(x) is float else addresses.pop(0) for x in given]

        return (slots_of if any(numbers) else addresses_of) if addresses_of(tensors) else None

    def profiled(self, name: str) -> Any:
        return torch.profiler.record_function(f"cutlass_codegen::{name}") if _profiler._is_profiler_enabled else None

    def layout(self, shape: Shape, strides: Shape, kind: Any) -> Layout:
        dtype, device, misalignment = kind
        return Layout(shape, strides, dtype_name(dtype), device, misalignment)

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        return _allocate(device, shape, strides, _DTYPES[dtype], stream)

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        return _allocate(device, (size,), (1,), torch.uint8, stream)


def _allocate(device: int, shape: Shape, strides: Shape, dtype: Any, stream: int) -> tuple[Any, int]:
    if stream == _current_stream(device):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    else:  # the allocator reuses a block on the stream that it was taken for
        cuda: Any = torch.cuda
        with cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return tensor, tensor.data_ptr()
