"""What the runtime needs from an array library."""

import abc
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError
from ..planning.views import ALIGNMENT, Layout

Shape = tuple[int, ...]
# An array's address, shape, strides and type. The type is all else that a plan depends on, in whatever form is quick
# to read. A number is its own address, and its type is None.
Reading = tuple[Any, Sequence[int], Sequence[int], Hashable]
# The same for a whole call: its slots, each shape followed by its strides, and the types.
Readings = tuple[list[Any], tuple[Sequence[int], ...], tuple[Hashable, ...]]
Recogniser = Callable[[Sequence[Any]], list[Any] | None]  # gives the slots of a call that it recognises


class TracedError(ArgumentTypeError):
    """An array stands for values to come. `stage` puts a call into the program that is being traced."""

    def __init__(self, message: str, stage: Callable[..., Any]) -> None:
        super().__init__(message)
        self.stage = stage


class Framework(abc.ABC):
    """A call follows the framework of its first array: its stream, its allocator and its kind of result."""

    has_current_stream = False
    waits = False  # for the result, before a call returns

    @abc.abstractmethod
    def read(self, value: Any, name: str, stream: int) -> Reading: ...

    def read_all(self, values: Sequence[Any]) -> Readings | None:
        """A short cut that reads a whole call, or gives up. It may let a bad array through, but not as a good type."""
        return None

    def recogniser(self, values: Sequence[Any]) -> Recogniser | None:
        """For arguments that have just been read: a quicker way to tell that others would read the same."""
        return None

    def note_written(self, arrays: Sequence[Any], /) -> None:  # noqa: B027
        """Tells the library that a kernel has changed these arrays of its own."""

    def profiled(self, name: str, /) -> AbstractContextManager[object] | None:
        """A range of this name, if the library's profiler is running."""
        return None

    def layout(self, shape: Shape, strides: Shape, kind: Any) -> Layout:
        """Expands a reading. This one is for those that `reading` has made."""
        return Layout(shape, strides, *kind)

    def current_stream(self, device: int) -> int:
        return 0

    @abc.abstractmethod
    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        """A new array of the kind of `like`, for use on `stream`, and its address. It is row-major if `like` is."""

    @abc.abstractmethod
    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        """Memory that is free for later work on `stream` once the first result is dropped, and its address."""


class HostNumber(Framework):
    def read(self, value: Any, name: str, stream: int) -> Reading:
        try:
            return float(value), (), (), None
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a float.") from None

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        raise ArgumentTypeError("the first argument must be an array.")

    def scratch(self, device: int, size: int, stream: int) -> tuple[object, int]:
        raise ArgumentTypeError("the first argument must be an array.")


def reading(address: int, shape: Shape, strides: Shape, dtype: str, device: int, readonly: bool = False) -> Reading:
    """The strides are in elements, and the dtype has our name."""
    return address, shape, strides, (dtype, device, address % ALIGNMENT, readonly)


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
