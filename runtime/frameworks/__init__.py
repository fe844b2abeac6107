"""The array libraries that we know. None is imported until one of its arrays is passed."""

import functools
import importlib
import numbers
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..planning.views import Layout
from .base import Framework, HostNumber

# A library, the class of its arrays, and our module for it.
_KNOWN = (("torch", "Tensor", ".torch"), ("cupy", "ndarray", ".cupy"), ("jax", "Array", ".jax"))

BY_TYPE: dict[type, Framework] = {}


class Guest(NamedTuple):
    framework: Framework
    signature: Hashable


def framework_of(value: object) -> Framework:
    kind = type(value)
    if kind not in BY_TYPE:
        BY_TYPE[kind] = _find(value)
    return BY_TYPE[kind]


def register(kind: type, framework: Framework) -> None:
    BY_TYPE[kind] = framework


def read(host: Framework, stream: int, value: object, name: str) -> tuple[Any, Hashable]:
    """Reads an argument of a call that follows `host`. The signature remembers who can expand it."""
    framework = framework_of(value)
    if framework is not host and framework.has_current_stream:
        framework = _adapter(".foreign")  # DLPack makes our stream wait for that library's current one
    address, signature = framework.read(value, name, stream)
    return address, signature if framework is host else Guest(framework, signature)


def layout_of(signature: Hashable, host: Framework) -> Layout | None:
    return signature.framework.layout(signature.signature) if isinstance(signature, Guest) else host.layout(signature)


def describe(array: object) -> Layout:
    framework = framework_of(array)
    layout = framework.layout(framework.read(array, "the array", framework.current_stream(array))[1])
    assert layout is not None
    return layout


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
