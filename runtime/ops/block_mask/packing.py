"""An attention mask as bits, which `mask_bits.cuh` describes, and the launch that makes them."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...integers import ceil_div
from ...planning.arguments import Address, Bytes, HostScalar, Int32, Int64, named, pointer_to
from ...planning.planner import Planner
from ...planning.views import ALIGNMENT, View

WORD = 32


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Made by `Library.block_mask`. `shape` is the booleans', and each stands for a `block` of queries and keys."""

    _bits: Any = field(repr=False)  # not public: their layout may change between releases
    shape: tuple[int, ...]
    block: tuple[int, int]


class Booleans(NamedTuple):
    """As `pack_mask.cuh` describes them."""

    mask: Bytes
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64
    column_stride: Int64
    heads: Int32
    rows: Int32
    columns: Int32
    keys: Int32
    aligned: Int32


class Words(NamedTuple):
    bits: Annotated[Address, pointer_to("unsigned")]
    words: Int32
    total: Int32


def booleans(mask: View | HostScalar) -> View:
    """As `[b, h, i, j]`, where an axis that repeats has extent 1."""
    if not isinstance(mask, View) or mask.dtype != "bool":
        raise ArgumentTypeError(
            "mask must be booleans, true where a key is seen. To add a bias, write score='s + bias[b, h, i, j]'."
        )
    if len(mask.shape) > 4:
        raise ArgumentError(f"mask has shape {list(mask.shape)}, and must broadcast to [batch, heads, queries, keys].")
    mask = mask.broadcast((1, 1, 1, 1, *mask.shape)[-4:])
    return mask._replace(
        shape=tuple(x if stride or not x else 1 for x, stride in zip(mask.shape, mask.strides, strict=True))
    )


def words_shape(shape: tuple[int, ...], keys: int) -> tuple[int, ...]:
    """One word serves a row of one boolean, however many keys there are."""
    return (*shape[:3], 1 if shape[3] == 1 else ceil_div(shape[3] * keys, WORD))


def pack(planner: Planner, mask: View, keys: int, bits: View) -> None:
    if bits.elements >= 2**31 or mask.shape[3] * keys >= 2**31:
        raise ArgumentError(f"mask has {math.prod(mask.shape):,} booleans, which is too many. Give it by blocks.")
    kernel = planner.helper("pack_mask")
    planner.launch(
        kernel,
        planner.looping_blocks(ceil_div(bits.elements, kernel.launch.block)),
        named(Booleans._make((mask, *mask.strides, *mask.shape[1:], keys, keys == 1 and mask.aligned(ALIGNMENT)))),
        named(Words(bits, bits.shape[3], bits.elements)),
    )
