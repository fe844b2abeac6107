"""An operation's schema as a custom op of torch, which follows from its arrays and the types of its options."""

import numbers
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from ..core.errors import ArgumentTypeError
from ..dtypes import dtype_name
from ..ops.pack_filter import Packing
from ..planning.operation import DTypeLike, Operation
from ..quantized.layout import Layout

_OPTION = "option:"  # before the name of an option that is passed among the operands


class _Codec(NamedTuple):
    """How an option of one type crosses into a custom op, and comes back. None crosses as it is."""

    schema: str
    there: Callable[[Any], Any] = lambda value: value
    back: Callable[[Any], Any] = lambda value: value


def _dtypes_as_text(value: Any) -> str:
    """One type, or pairs of an output's name and its type."""
    return " ".join([f"{name}={dtype}" for name, dtype in value]) if isinstance(value, tuple) else dtype_name(value)


def _dtypes_of_text(text: str) -> object:
    return tuple(tuple(pair.split("=", 1)) for pair in text.split()) if "=" in text else text


_CODECS: dict[object, _Codec] = {
    bool: _Codec("bool"),
    int: _Codec("SymInt"),
    float: _Codec("float"),
    str: _Codec("str"),
    DTypeLike: _Codec("str?", _dtypes_as_text, _dtypes_of_text),
    tuple[int, ...]: _Codec("SymInt[]", list, tuple),
    Layout: _Codec("SymInt[]", Layout.as_integers, Layout.from_integers),
    Packing: _Codec("SymInt[]", Packing.as_integers, Packing.from_integers),
}


class Variable(NamedTuple):
    """A number that a graph holds as a tensor on the CPU."""

    tensor: Any


class Arguments(NamedTuple):
    """A call, as a library's methods pass it on."""

    options: Any
    arrays: tuple[Any, ...]
    named: dict[str, Any]  # the optional arrays that were given, and the operands
    sms: int | None


class Schema:
    """Takes a call to the custom op's arguments and back. `torch.compile` traces `flattened`."""

    def __init__(self, op: Operation) -> None:
        self._options, self._arrays, self._optional = op.options, op.arrays, op.optional_arrays
        self._positional = len(op.arrays)
        hints = typing.get_type_hints(op.options)
        self._codecs = [_codec_of(hint) for hint in hints.values()]
        self.parameters = ", ".join(
            [
                *(f"Tensor {name}" for name in op.arrays),
                *(f"Tensor? {name.replace('.', '_')}" for name in op.optional_arrays),
                *(f"{codec.schema} {name}" for name, codec in zip(hints, self._codecs, strict=True)),
                "Tensor[] operands, float[] constants, Tensor[] variables, str names, SymInt? sms",
            ]
        )

    def flattened(self, call: Arguments) -> list[Any]:
        """torch would fix a `float` argument's value in the graph. So one that varies goes as a tensor on the CPU."""
        tensors, constants, variables, options = {}, {}, {}, []
        for name, codec, value in zip(self._options._fields, self._codecs, call.options, strict=True):
            if isinstance(value, (float, torch.SymFloat)) and not has_static_value(value):
                value = Variable(_on_cpu(value))
            if isinstance(value, Variable):
                variables[_OPTION + name], value = value.tensor, None
            options.append(None if value is None else codec.there(value))
        for name, value in call.named.items():
            if not isinstance(value, (int, float, torch.Tensor)) and isinstance(value, numbers.Real):
                value = float(value)  # one of NumPy's
            if isinstance(value, Variable):
                variables[name] = value.tensor
            elif isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and name not in self._optional:
                if has_static_value(value):
                    constants[name] = value * 1.0
                else:
                    variables[name] = _on_cpu(value)
            elif not isinstance(value, torch.Tensor):
                raise ArgumentTypeError(
                    f"{name} is a {type(value).__name__}, and under torch.compile must be a tensor."
                )
            elif name not in self._optional:
                tensors[name] = value
        return [
            *call.arrays,
            *[call.named.get(name) for name in self._optional],
            *options,
            *[list(group.values()) for group in (tensors, constants, variables)],
            " ".join([*tensors, *constants, *variables]),
            call.sms,
        ]

    def restored(self, flat: Sequence[Any], read: Callable[[Any], Any] = float) -> Arguments:
        """`read` takes a variable's tensor to its value."""
        *flat, tensors, constants, variables, names, sms = flat
        arrays, optional = flat[: self._positional], flat[self._positional : -len(self._codecs)]
        given = zip(self._codecs, flat[-len(self._codecs) :], strict=True)
        options = self._options(*(None if x is None else codec.back(x) for codec, x in given))
        named = {name: x for name, x in zip(self._optional, optional, strict=True) if x is not None}
        named |= zip(names.split(), [*tensors, *constants, *map(read, variables)], strict=True)
        varying = {name.removeprefix(_OPTION): named.pop(name) for name in names.split() if name.startswith(_OPTION)}
        return Arguments(options._replace(**varying), tuple(arrays), named, sms)

    def with_options(self, flat: Sequence[Any], **options: Any) -> list[Any]:
        changed, first = [*flat], self._positional + len(self._optional)
        for name, value in options.items():
            index = self._options._fields.index(name)
            changed[first + index] = None if value is None else self._codecs[index].there(value)
        return changed

    def places(self, flat: Sequence[Any]) -> list[Any]:
        """The key of each argument that is a tensor, or None. To autograd, an empty list is one of tensors."""
        *_, tensors, constants, variables, names, _ = flat
        lists: tuple[Any, ...] = names.split()[: len(tensors)], None if constants else [], [None] * len(variables)
        return [*(f"_{x}" for x in self._arrays), *self._optional, *[None] * len(self._codecs), *lists, None, None]


def _on_cpu(value: Any) -> Any:
    """A product is the one form that torch turns back into the tensor that it holds a varying float in."""
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _codec_of(hint: Any) -> _Codec:
    if type(None) not in typing.get_args(hint):
        return _CODECS[hint]
    codec = _CODECS[typing.get_args(hint)[0]]
    return codec._replace(schema=f"{codec.schema}?")
