"""What the runtime needs from an array library."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError
from ..planning.views import Layout, View


class Framework(abc.ABC):
    """A call follows the framework of its first array: its stream, its allocator and its kind of result."""

    has_current_stream = False
    waits = False  # for the result, before a call returns

    @abc.abstractmethod
    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        """The value's address, and a signature that is quick to make and that `layout` can expand."""

    def read_alike(self, values: Sequence[Any], kind: type, addresses: list[Any]) -> tuple[Hashable, ...] | None:
        """A short cut that reads a whole call: appends the addresses, and returns the signatures, or gives up."""
        return None

    @abc.abstractmethod
    def layout(self, signature: Any) -> Layout | None:
        """None for a number."""

    @abc.abstractmethod
    def current_stream(self, array: Any) -> int: ...

    @abc.abstractmethod
    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        """A new array on the device of `like`, for use on `stream`, and its address. It is row-major if `like` is."""

    @abc.abstractmethod
    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        """Memory that is free for later work on `stream` once the first result is dropped, and its address."""


class HostNumber(Framework):
    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        try:
            return float(value), None
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a float.") from None

    def layout(self, signature: Any) -> None:
        return None

    def current_stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        raise ArgumentTypeError("the first argument must be an array.")

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        raise ArgumentTypeError("the first argument must be an array.")


def not_on_gpu(name: str, place: object) -> ArgumentError:
    return ArgumentError(f"{name} is on {place}, and must be on a CUDA device.")


def stream_handle(stream: Any) -> int:
    """A stream of torch, CuPy or cuda.core, or the driver's handle."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    raise ArgumentTypeError(f"stream must be a CUDA stream or its handle, not {stream!r}.")
