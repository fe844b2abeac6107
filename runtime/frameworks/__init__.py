"""The array libraries that we know. None is imported until one of its arrays is passed."""

import functools
import importlib
import numbers
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..core.errors import ArgumentTypeError
from ..dtypes import dtype_name
from ..planning.views import Layout
from .base import Framework, HostNumber, Readings, TracedError

# A library, the class of its arrays, and our module for it.
_KNOWN = (("torch", "Tensor", ".torch"), ("cupy", "ndarray", ".cupy"), ("jax", "Array", ".jax"))

BY_TYPE: dict[type, Framework] = {}


class _Guest(NamedTuple):
    """The type of an array that is not of its call's framework."""

    framework: Framework
    type: Hashable


def framework_of(value: object) -> Framework:
    kind = type(value)
    if kind not in BY_TYPE:
        BY_TYPE[kind] = _find(value)
    return BY_TYPE[kind]


def register(kind: type, framework: Framework) -> None:
    BY_TYPE[kind] = framework


def read_each(values: Sequence[Any], names: Sequence[str], stream: int | None) -> Readings:
    """Reads a call's arguments, which may be of any frameworks, and says what is wrong with one that cannot be read."""
    host = framework_of(values[0])
    if stream is None:
        stream = host.current_stream(_layout(values[0], names[0]).device) if host.has_current_stream else 0
    slots, sizes, types = [], list[Sequence[int]](), list[Hashable]()
    for value, name in zip(values, names, strict=True):
        framework = framework_of(value)
        if framework is not host and framework.has_current_stream:
            framework = _adapter(".foreign")  # DLPack makes our stream wait for that library's current one
        address, shape, strides, kind = framework.read(value, name, stream)
        slots.append(address)
        sizes += shape, strides
        types.append(kind if framework is host or kind is None else _Guest(framework, kind))
    return slots, tuple(sizes), tuple(types)


def layouts_of(host: Framework, sizes: Sequence[Sequence[int]], types: Sequence[Hashable]) -> list[Layout | None]:
    """Expands what has been read. A number has no layout."""
    layouts = []
    for shape, strides, kind in zip(sizes[::2], sizes[1::2], types, strict=True):
        framework, kind = kind if isinstance(kind, _Guest) else (host, kind)
        layouts.append(None if kind is None else framework.layout(tuple(shape), tuple(strides), kind))
    return layouts


def describe(array: Any, name: str = "w") -> tuple[tuple[int, ...], str]:
    """Its shape and dtype."""
    try:
        layout = _layout(array, name)
    except TracedError:
        return tuple(array.shape), dtype_name(array.dtype)
    return layout.shape, layout.dtype


def _layout(array: object, name: str) -> Layout:
    framework = framework_of(array)
    _, shape, strides, kind = framework.read(array, name, 0)
    if kind is None:
        raise ArgumentTypeError(f"{name} must be an array, not a number.")
    return framework.layout(tuple(shape), tuple(strides), kind)


def _find(value: object) -> Framework:
    if isinstance(value, numbers.Real):
        return HostNumber()
    for library, array, module in _KNOWN:
        if library in sys.modules and isinstance(value, getattr(sys.modules[library], array, ())):
            return _adapter(module)
    return _adapter(".foreign")


@functools.cache
def _adapter(module: str) -> Framework:
    adapter: Framework = importlib.import_module(module, __package__).Adapter()
    return adapter
