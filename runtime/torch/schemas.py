"""An operation's schema as a custom op of torch, which follows from its arrays and the types of its options."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.errors import ArgumentTypeError
from ..dtypes import dtype_name
from ..ops.pack_filter import Packing
from ..planning.operation import DTypeLike, Operation
from ..quantized.layout import Layout


class _Codec(NamedTuple):
    """How an option of one type crosses into a custom op, and comes back. None crosses as it is."""

    schema: str
    there: Callable[[Any], Any] = lambda value: value
    back: Callable[[Any], Any] = lambda value: value


_CODECS: dict[object, _Codec] = {
    bool: _Codec("bool"),
    int: _Codec("SymInt"),
    float: _Codec("float"),
    str: _Codec("str"),
    DTypeLike: _Codec("str?", dtype_name),
    tuple[int, ...]: _Codec("SymInt[]", list, tuple),
    Layout: _Codec("SymInt[]", Layout.as_integers, Layout.from_integers),
    Packing: _Codec("SymInt[]", Packing.as_integers, Packing.from_integers),
}


class Arguments(NamedTuple):
    """A call, as a library's methods pass it on."""

    options: Any
    arrays: tuple[Any, ...]
    named: dict[str, Any]  # the optional arrays that were given, and the operands
    sms: int | None


class Schema:
    """Takes a call to the custom op's arguments and back. `torch.compile` traces `flattened`."""

    def __init__(self, op: Operation) -> None:
        self._options, self._positional, self._optional = op.options, len(op.arrays), op.optional_arrays
        hints = typing.get_type_hints(op.options)
        self._codecs = [_codec_of(hint) for hint in hints.values()]
        self.parameters = ", ".join(
            [
                *(f"Tensor {name}" for name in op.arrays),
                *(f"Tensor? {name.replace('.', '_')}" for name in op.optional_arrays),
                *(f"{codec.schema} {name}" for name, codec in zip(hints, self._codecs, strict=True)),
                "Tensor[] operands, str[] operand_names, float[] scalars, str[] scalar_names, SymInt? sms",
            ]
        )

    def flattened(self, call: Arguments) -> list[Any]:
        tensors, scalars = {}, {}
        for name, value in call.named.items():
            if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and name not in self._optional:
                scalars[name] = value * 1.0
            elif not isinstance(value, torch.Tensor):
                raise ArgumentTypeError(
                    f"{name} is a {type(value).__name__}, and under torch.compile must be a tensor."
                )
            elif name not in self._optional:
                tensors[name] = value
        return [
            *call.arrays,
            *[call.named.get(name) for name in self._optional],
            *[None if x is None else codec.there(x) for codec, x in zip(self._codecs, call.options, strict=True)],
            *(list(tensors.values()), list(tensors), list(scalars.values()), list(scalars), call.sms),
        ]

    def restored(self, flat: Sequence[Any]) -> Arguments:
        *flat, tensors, tensor_names, scalars, scalar_names, sms = flat
        arrays, optional = flat[: self._positional], flat[self._positional : -len(self._codecs)]
        given = zip(self._codecs, flat[-len(self._codecs) :], strict=True)
        options = self._options(*(None if x is None else codec.back(x) for codec, x in given))
        named = {name: x for name, x in zip(self._optional, optional, strict=True) if x is not None}
        named |= zip([*tensor_names, *scalar_names], [*tensors, *scalars], strict=True)
        return Arguments(options, tuple(arrays), named, sms)


def _codec_of(hint: Any) -> _Codec:
    if type(None) not in typing.get_args(hint):
        return _CODECS[hint]
    codec = _CODECS[typing.get_args(hint)[0]]
    return codec._replace(schema=f"{codec.schema}?")
