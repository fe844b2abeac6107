"""Arithmetic on sizes. None of it branches on a size that is being traced."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

from .tracing import opaque, where

gcd, _bit_length = opaque(math.gcd), opaque(int.bit_length)
_MOST_BITS = 256  # of a product of sizes


def ceil_div(total: int, each: int) -> int:
    return (total + (each - 1)) // each


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def minimum(x: int, y: int) -> int:
    return where(x < y, x, y)


def maximum(x: int, y: int) -> int:
    return where(x < y, y, x)


def bucket(size: int, granule: int, bits: int) -> int:
    """The largest of the sizes that get the same choice of kernel as this one.

    Sizes are rounded up to a multiple of `granule`, or to `bits` significant bits where that is coarser. Small sizes
    are rounded only to two bits: 1, 2, 3, 4, 6, 8, 12 and so on.
    """
    return size + -size % _widths(granule, bits)(_bit_length(size - 1))


@functools.cache
def _widths(granule: int, bits: int) -> Callable[[int], int]:
    """`bucket_width` as a table, so that a trace calls no Python for it."""
    return opaque([bucket_width(length, granule, bits) for length in range(_MOST_BITS)].__getitem__)


def bucket_width(length: int, granule: int, bits: int) -> int:
    """Of the buckets of sizes up to `2 ** length`."""
    power = 1 << length
    return max(power >> bits, min(granule, power >> 2), 1)


def is_whole(value: Any, least: int, most: float = math.inf) -> bool:
    """NumPy's integers count, and bools and floats do not."""
    integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    return integer and bool(least <= value) and (most == math.inf or bool(value <= most))
