"""torch, CuPy, JAX and NumPy behind the array API, and fields of a few bits in arrays of int32."""

import functools
import importlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import KNOWN_DTYPES, dtype_name

Array = Any


def namespace(**arrays: Array) -> Any:
    """Of the arrays that are not None, which must be of one library and on one device."""
    import array_api_compat as api

    given = {name: x for name, x in arrays.items() if x is not None}
    try:
        xp = api.array_namespace(*given.values())
        devices = {name: str(api.device(x)) for name, x in given.items()}
    except (TypeError, AttributeError):
        kinds = ", ".join(f"{name} is a {type(x).__name__}" for name, x in given.items())
        raise ArgumentTypeError(f"{kinds}; all must be arrays of one of torch, CuPy, JAX and NumPy.") from None
    if len({*devices.values()}) > 1:
        raise ArgumentError(", ".join(f"{name} is on {x}" for name, x in devices.items()) + "; all must be on one.")
    return xp


def cast(x: Array, dtype: str) -> Array:
    """NumPy alone would warn of a value that is not finite, before the caller could refuse it."""
    import numpy

    xp, name = namespace(x=x), KNOWN_DTYPES[dtype].array_name
    with numpy.errstate(over="ignore", invalid="ignore"):
        return xp.astype(x, getattr(xp, name, None) or getattr(importlib.import_module("ml_dtypes"), name), copy=False)


def is_integer(x: Array) -> bool:
    return dtype_name(x.dtype).removeprefix("u").startswith("int")


def finite(x: Array) -> bool:
    return bool(namespace(x=x).isfinite(cast(x, "fp32")).all())


def positions(count: int, like: Array) -> Array:
    import array_api_compat as api

    xp = namespace(like=like)
    return xp.arange(count, dtype=xp.int32, device=api.device(like))


def constant(values: Sequence[float], dtype: str, like: Array) -> Array:
    import array_api_compat as api

    xp = namespace(like=like)
    return xp.asarray([*values], dtype=getattr(xp, KNOWN_DTYPES[dtype].array_name), device=api.device(like))


def lookup(table: Sequence[float], indices: Array, dtype: str) -> Array:
    xp = namespace(indices=indices)
    return xp.reshape(xp.take(constant(table, dtype, indices), xp.reshape(indices, (-1,))), tuple(indices.shape))


def padded(x: Array, axis: int, multiple: int) -> Array:
    """With zeros at the end."""
    import array_api_compat as api

    xp, shape = namespace(x=x), list(x.shape)
    shape[axis] = -shape[axis] % multiple
    return xp.concat([x, xp.zeros(tuple(shape), dtype=x.dtype, device=api.device(x))], axis=axis) if shape[axis] else x


def dense(x: Array, shape: tuple[int, ...]) -> Array:
    """Reshaped, and row-major whatever order its library kept it in."""
    xp = namespace(x=x)
    return xp.reshape(xp.reshape(x, (-1,)), shape)


def joined(fields: Iterable[Array], bits: int) -> Array:
    """Words that hold these fields, the first in the lowest bits."""
    return functools.reduce(operator.or_, (field << bits * index for index, field in enumerate(fields)))


def split(words: Array, bits: int, axis: int) -> Array:
    """Reads the words along a negative axis as one stream of fields, from the lowest bit. Three bits straddle words."""
    xp = namespace(words=words)
    words = xp.moveaxis(words, axis, -1)
    period = bits if 32 % bits else 1

    def field(start: int) -> Array:
        (word, shift), mask = divmod(start, 32), (1 << bits) - 1
        low = (words[..., word::period] >> shift) & (mask & (1 << 32 - shift) - 1)
        return low if shift + bits <= 32 else low | (words[..., word + 1 :: period] << 32 - shift) & mask

    fields = xp.stack([field(start) for start in range(0, 32 * period, bits)], axis=-1)
    return xp.moveaxis(xp.reshape(fields, (*words.shape[:-1], words.shape[-1] * 32 // bits)), -1, axis)
