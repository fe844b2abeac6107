"""Typed groups of a kernel's arguments.

A group is a named tuple whose fields have the types below, and it is declared once, beside the code that fills it.
The generator writes the C++ signature and the manifest's parameters from the class. The runtime fills in an instance.
"""

import functools
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from ..core.tensormap import Im2col
from .views import ALIGNMENT, View


class HostScalar(NamedTuple):
    """A Python number among a call's arguments. It may change from call to call without a new plan."""

    slot: int


class Mapped(NamedTuple):
    """An array that a kernel reads or writes through a tensor map."""

    view: View
    box: tuple[int, ...] | None = None  # in place of the manifest's
    walk: Im2col | None = None
    used: bool = True  # if not, the kernel never reads the descriptor, and it is not encoded

    def axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The extents, and the strides in bytes, as a tensor map has them."""
        view = self.view
        # An axis that repeats one element has extent 1; the kernel keeps its coordinate at 0.
        extents = [extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True)]
        return tuple(extents[::-1]), tuple(stride * view.size or ALIGNMENT for stride in view.strides[-2::-1])


class Type(NamedTuple):
    manifest: Literal["tensor_map", "pointer", "int32", "int64", "float32"]
    cpp: str  # the generator may fill in `{element}`


class Named(NamedTuple):
    """A parameter's name, where it is not the default: the field's, after the group's prefix if it has one."""

    pattern: str  # `{}` stands for the prefix


def pointer_to(cpp: str) -> Type:
    return Type("pointer", f"{cpp}*")


Address = View | None  # None is a null pointer
Int32 = Annotated[int, Type("int32", "int")]
Int64 = Annotated[int, Type("int64", "int64_t")]
Float32 = Annotated[float | HostScalar, Type("float32", "float")]
TensorMap = Annotated[Mapped | None, Type("tensor_map", "const __grid_constant__ TensorMap")]
Bytes = Annotated[Address, pointer_to("const void")]
OutputBytes = Annotated[Address, pointer_to("void")]
Elements = Annotated[Address, pointer_to("const {element}")]
OutputElements = Annotated[Address, pointer_to("{element}")]
Indices = Annotated[Address, pointer_to("const int")]
OutputIndices = Annotated[Address, pointer_to("int")]
Floats = Annotated[Address, pointer_to("float")]
Counters = Annotated[Address, pointer_to("uint64_t")]

Value = float | View | Mapped | HostScalar | None
Values = dict[str, Value]


class Field(NamedTuple):
    name: str  # in the group
    parameter: str
    type: Type


@functools.lru_cache(maxsize=4096)
def fields(group: type, prefix: str = "") -> Sequence[Field]:
    found = []
    for name, hint in typing.get_type_hints(group, include_extras=True).items():
        notes = {type(note): note for note in hint.__metadata__}
        default = f"{prefix}_{name}" if prefix else name
        found.append(Field(name, notes[Named].pattern.format(prefix) if Named in notes else default, notes[Type]))
    return tuple(found)


def named(group: tuple[Any, ...], prefix: str = "") -> Values:
    """A group's values, by the names of its parameters."""
    return {field.parameter: value for field, value in zip(fields(type(group), prefix), group, strict=True)}
