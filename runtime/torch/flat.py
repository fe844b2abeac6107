"""A call's arguments as a custom op can take them: its tensors, its numbers, and a literal that says where they go."""

import ast
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..core.errors import ArgumentTypeError
from ..ops.pack_filter import PackedFilter, Packing
from ..quantized.layout import Layout
from ..quantized.weight import QuantizedWeight

_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def flatten(value: Any, tensors: list[Any], ints: list[Any], floats: list[Any]) -> str:
    """torch.compile traces this. A set stands for the next of one list, and a list for one of our classes."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, torch.dtype):
        return repr(str(value))
    for index, (kinds, found) in enumerate(
        ((torch.Tensor, tensors), ((int, torch.SymInt), ints), ((float, torch.SymFloat), floats))
    ):
        if isinstance(value, kinds):
            found.append(value)
            return "{" + str(index) + "}"
    if isinstance(value, QuantizedWeight):
        return "[" + flatten((value._words, value._factors, value._order, value._layout), tensors, ints, floats) + "]"
    if isinstance(value, PackedFilter):
        return "[" + flatten((value.data, value.packing), tensors, ints, floats) + "]"
    if isinstance(value, (tuple, list)):
        return "(" + "".join([flatten(item, tensors, ints, floats) + "," for item in value]) + ")"
    if isinstance(value, Mapping):
        return (
            "{" + "".join([repr(key) + ":" + flatten(x, tensors, ints, floats) + "," for key, x in value.items()]) + "}"
        )
    raise ArgumentTypeError(f"a {type(value).__name__} cannot be an argument under torch.compile.")


def restore(text: str, *lists: Sequence[Any]) -> Any:
    return _restore(_parse(text), [iter(items) for items in lists])


def _restore(value: Any, lists: Sequence[Iterator[Any]]) -> Any:
    if isinstance(value, set):
        return next(lists[min(value)])
    if isinstance(value, tuple):
        return tuple(_restore(item, lists) for item in value)
    if isinstance(value, dict):
        return {key: _restore(item, lists) for key, item in value.items()}
    if isinstance(value, list):
        *arrays, layout = _restore(value[0], lists)
        if len(arrays) == 1:
            return PackedFilter(arrays[0], Packing(*layout))
        return QuantizedWeight(arrays[0], arrays[1], arrays[2], Layout(*layout))
    return value
