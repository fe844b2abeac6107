"""A call as plain data. `verify`, `tune` and `bench` fill it with random numbers, and `export` plans it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from cutlass_codegen.runtime.epilogue import Epilogue


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    order: str = "row"  # of its last two axes
    scale: float = 1.0  # of its values, which are normal. A product's int8 inputs take their whole range instead.
    block: int | None = None  # the rows that share a scale, if it is a quantized weight
    draw: Callable[[numpy.random.Generator], Any] | None = None  # gives its values, where not just any will do
    free_axes: int = 0  # the last ones, whose extents a caller may choose, because a program computes their indices
    scales: tuple[int, ...] | None = None  # its block, if it is a `Scaled`


class Call(NamedTuple):
    spec: dict[str, Any]  # of the kernel
    arrays: dict[str, Array]  # the positional ones
    operands: dict[str, Array | None]  # and those that go by name. None is a scalar from the host.
    outputs: dict[str, Array]
    options: dict[str, Any]
    derive: Callable[[Any], dict[str, Any]] | None = None  # from the inputs' `Values`, those that follow from others


class Case(NamedTuple):
    """One thing that `verify` runs."""

    label: str
    call: Call
    needs: str = ""  # a parameter that the kernels of an earlier release lack


def operands_of(
    formula: Epilogue, dtypes: Mapping[str, str], extents: Mapping[str, tuple[int, ...]]
) -> dict[str, Array | None]:
    """`extents` has the shape of each kind of operand that is not a scalar."""
    return {
        name: None if kind == "scalar" else Array(extents.get(kind, (1,)), dtypes[name])
        for name, kind in formula.operands
    }


def poison_for(dtype: str) -> float:
    """NaN, or for integers a value that a result is unlikely to have."""
    return -77 if dtype.startswith("int") else math.nan


def shape_text(shape: dict[str, int]) -> str:
    """As `--shape` takes it, without the sizes that are 1 by default."""
    optional = ("batch", "group", "groups", "stride")
    return ",".join(f"{key}={size}" for key, size in shape.items() if size != 1 or key not in optional)
