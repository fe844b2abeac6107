"""8-bit values, with the scales that multiply them."""

import operator
from collections.abc import Sequence
from typing import Any

from .core.errors import ArgumentError, ArgumentTypeError
from .dtypes import BYTES, SCALE_TYPES, dtype_name
from .integers import ceil_div, is_whole
from .quantized import arrays
from .quantized.arrays import Array

Block = tuple[int, int]  # the elements that share a scale along each of the last two axes, with -1 for all of them
_USUAL_BLOCKS = ((1, 128), (128, 128), (128, 1), (1, -1), (-1, 1))


class Scaled:
    """`values [..., R, C]`, each times the scale of its block. Nothing is copied.

    `block` may be left out where the scales broadcast to the values, or where one block of powers of two fits them.
    """

    def __init__(self, values: Array, scales: Array, block: Sequence[int] | None = None) -> None:
        for name, array in (("values", values), ("scales", scales)):
            if not (hasattr(array, "shape") and hasattr(array, "dtype")):
                raise ArgumentTypeError(f"{name} must be an array, and is a {type(array).__name__}.")
        check_types(dtype_name(values.dtype), dtype_name(scales.dtype))
        self.values, self.scales = values, scales
        self.block = block_of(tuple(values.shape), tuple(scales.shape), block)

    @classmethod
    def _unchecked(cls, block: Block, parts: Sequence[Any]) -> "Scaled":
        """JAX rebuilds one around leaves that need not be arrays."""
        made = object.__new__(cls)
        (made.values, made.scales), made.block = parts, block
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.scales.nbytes)

    @property
    def mT(self) -> "Scaled":  # noqa: N802
        """With the last two axes of both arrays exchanged."""
        rank = len(self.scales.shape)
        scales = _turned(self.scales) if rank > 1 else self.scales[:, None] if rank else self.scales
        return Scaled(_turned(self.values), scales, self.block[::-1])

    @property
    def T(self) -> "Scaled":  # noqa: N802
        if len(self.shape) != 2:
            raise ArgumentError(f"the values have shape {list(self.shape)}. To turn a stack of matrices, use .mT.")
        return self.mT

    def dequantize(self) -> Array:
        """Each value times its scale, in fp32."""
        xp = arrays.namespace(values=self.values, scales=self.scales)
        values, scales = (xp.astype(x, xp.float32, copy=False) for x in (self.values, self.scales))
        scales = xp.reshape(scales, (1, 1, *scales.shape)[-max(scales.ndim, 2) :])
        for axis, size in zip((-2, -1), self.block, strict=True):
            if size > 1 and scales.shape[axis] > 1:
                scales = xp.take(scales, arrays.positions(self.shape[axis], scales) // size, axis=axis)
        return values * scales

    def __repr__(self) -> str:
        types = f"{dtype_name(self.values.dtype)} by {dtype_name(self.scales.dtype)}"
        return f"Scaled(shape={list(self.shape)}, block={self.block}, {types})"


def check_types(values: str, scales: str) -> None:
    if values not in BYTES:
        raise ArgumentTypeError(f"the values are {values}, and must be e4m3, e5m2 or int8.")
    if scales not in SCALE_TYPES:
        advice = " If they are exponents, view them as float8_e8m0fnu." * (scales == "uint8")
        raise ArgumentTypeError(f"the scales are {scales}, and must be fp32, bf16, fp16 or e8m0.{advice}")


def checked_block(block: Any) -> Block:
    try:  # torch.compile may have made them symbols, which this fixes
        sizes = [operator.index(x) for x in block]
    except TypeError:
        sizes = []
    if len(sizes) != 2 or not all(is_whole(x, -1, 2**30) and x != 0 for x in sizes):
        raise ArgumentError(f"block is {block!r}, and must be two sizes, as in (1, 128), with -1 for a whole axis.")
    return sizes[0], sizes[1]


def scales_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    counts = (1 if size < 0 else ceil_div(extent, size) for extent, size in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


def block_of(values: tuple[int, ...], scales: tuple[int, ...], given: Any) -> Block:
    """Checks the shapes against the block, or finds it."""
    if len(values) < 2:
        raise ArgumentError(f"the values have shape {list(values)}, and must have two axes or more.")
    counts = (1, 1, *scales)[-2:]
    block = checked_block(given) if given is not None else (_size(values[-2], counts[0]), _size(values[-1], counts[1]))
    batch = zip(scales[:-2][::-1], values[:-2][::-1], strict=False)
    batches_fit = len(scales) <= len(values) and all(x == y or x == 1 for x, y in batch)
    either_axis = given is None and len(scales) == 1 and block[1] > 1
    if 0 in block or either_axis or not batches_fit or scales_shape(values, block)[-2:] != counts:
        fitting = "; ".join(f"{list(scales_shape(values, x))} for {x}" for x in ([block] if given else _USUAL_BLOCKS))
        raise ArgumentError(
            f"scales of shape {list(scales)} do not fit values of {list(values)}. They would be {fitting}."
            + " For another block, pass block=." * (given is None)
        )
    return block


def _size(extent: int, count: int) -> int:
    """Along one axis, or 0 if none fits. Two powers of two never give the same count, unless that is 1."""
    if count in (1, extent):
        return -1 if count == 1 else 1
    return next((1 << bits for bits in range(1, 31) if ceil_div(extent, 1 << bits) == count), 0)


def _turned(array: Array) -> Array:
    return array.T if len(array.shape) == 2 else array.swapaxes(-1, -2)
