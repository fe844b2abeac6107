"""Checks a call's mask, and queues the launches that list each tile's blocks of keys."""

import math
from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...integers import ceil_div
from ...planning.arguments import Address, Bytes, HostScalar, Int32, Int64, OutputIndices, Values, named, pointer_to
from ...planning.planner import Planner
from ...planning.views import View, broadcasts_to, dense_strides
from ..block_mask.packing import WORD, Words, booleans, pack, words_shape

BITS = "mask.bits"  # the name that a `BlockMask` has among a call's arrays
_MAX_ENTRIES = 2**27


class Bits(NamedTuple):
    """This group and the next are as `mask_bits.cuh` describes them."""

    mask_bits: Annotated[Address, pointer_to("const unsigned")]
    mask_batch_stride: Int64
    mask_head_stride: Int64
    mask_row_stride: Int64
    mask_last_word: Int32
    mask_queries: Int32


class Lists(NamedTuple):
    lists: OutputIndices
    list_batch_stride: Int32
    list_head_stride: Int32
    list_tile_stride: Int32
    list_blocks: Int32


class KeyLists(NamedTuple):
    """As `mark_keys.cuh` describes them."""

    indices: Bytes
    batch_stride: Int64
    query_stride: Int64
    stride: Int64
    wide: Int32
    queries: Int32
    length: Int32


class Tiles(NamedTuple):
    batches: Int32
    heads: Int32
    tiles: Int32
    queries: Int32
    tile_queries: Int32
    block_words: Int32


class Mask(NamedTuple):
    view: View  # [b, h, rows, booleans, words or indices], where an axis that repeats has extent 1
    queries: int = 1  # that share a row
    by_indices: bool = False

    @staticmethod
    def of_booleans(mask: View | HostScalar, wanted: tuple[int, ...]) -> "Mask":
        view = booleans(mask)
        assert isinstance(mask, View)
        _check_shape(mask.shape, wanted, (1, 1))
        return Mask(view)

    @staticmethod
    def of_bits(bits: View, described: tuple[int, ...], wanted: tuple[int, ...]) -> "Mask":
        """`described` is a `BlockMask`'s block, and then its shape."""
        block, shape = described[:2], described[2:]
        _check_shape(shape, wanted, block)
        whole = words_shape((1, 1, 1, 1, *shape)[-4:], block[1])
        fits = len(bits.shape) == 4 and all(x in (1, y) for x, y in zip(bits.shape, whole, strict=True))
        if not fits or bits.dtype != "int32" or (bits.shape[3] > 1 and bits.strides[3] != 1):
            raise ArgumentError("mask was not made by block_mask.")
        return Mask(bits, block[0])

    @staticmethod
    def of_indices(indices: View | HostScalar, wanted: tuple[int, ...]) -> "Mask":
        if not isinstance(indices, View) or indices.dtype not in ("int32", "int64"):
            raise ArgumentTypeError("indices must be an int32 or int64 array on the device.")
        (batches, _, queries, _), shape = wanted, (1, *indices.shape)[-3:]
        if len(indices.shape) not in (2, 3) or not broadcasts_to(shape[:2], (batches, queries)):
            raise ArgumentError(f"indices has shape {list(indices.shape)}, and must be [{batches}, {queries}, top].")
        return Mask(indices.broadcast(shape).unsqueezed(1), by_indices=True)

    def bind(self, planner: Planner, sizes: tuple[int, int], tile: tuple[int, int]) -> Values:
        """`sizes` and `tile` are queries and keys."""
        bits, (queries, keys) = self.view, sizes
        if self.by_indices:
            bits = _marked(planner, self.view, keys)
        elif bits.dtype == "bool":
            shape = words_shape(bits.shape, 1)
            bits = planner.scratch("mask", shape, dense_strides(shape), "int32")
            if bits.elements:
                pack(planner, self.view, 1, bits)
        (batches, heads, rows, words), blocks = bits.shape, ceil_div(keys, tile[1])
        shape = batches, heads, ceil_div(queries, tile[0]) if rows > 1 else 1, 2 * blocks + 1
        if math.prod(shape) > _MAX_ENTRIES:
            raise ArgumentError("mask has over 2^26 blocks of keys in all. Take fewer heads or queries in one call.")
        lists = planner.scratch("lists", shape, dense_strides(shape), "int32").broadcast(shape)
        values = named(Bits._make((bits, *bits.broadcast(bits.shape).strides[:3], words - 1, self.queries)))
        values |= named(Lists._make((lists, *lists.strides[:3], blocks)))
        tiles = Tiles._make((*shape[:3], queries if rows > 1 else 1, tile[0], tile[1] // WORD))
        if count := math.prod(shape[:3]) * bool(rows):
            planner.launch(planner.helper("list_blocks"), planner.looping_blocks(count), values, named(tiles))
        return values


def _marked(planner: Planner, indices: View, keys: int) -> View:
    (batches, _, rows, length), (batch_stride, _, *strides) = indices.shape, indices.strides
    shape = batches, 1, rows, ceil_div(keys, WORD)
    if math.prod(shape) >= 2**31:
        raise ArgumentError("indices choose among 2^36 pairs of a query and a key, or more. Take fewer queries.")
    bits = planner.scratch("mask", shape, dense_strides(shape), "int32")
    if bits.elements:
        lists = KeyLists._make((indices, batch_stride, *strides, indices.size == 8, rows, length))
        words = Words(bits, shape[3], bits.elements)
        planner.launch(planner.helper("mark_keys"), planner.looping_blocks(batches * rows), named(lists), named(words))
    return bits


def _check_shape(shape: tuple[int, ...], wanted: tuple[int, ...], block: tuple[int, ...]) -> None:
    """A `wanted` axis is divided into blocks."""
    counts = (*wanted[:2], *map(ceil_div, wanted[2:], block))
    if not all(x in (1, y) for x, y in zip(shape[::-1], counts[::-1], strict=False)):
        blocks = f" in blocks of {block}" * (block != (1, 1))
        raise ArgumentError(f"mask has shape {list(shape)}, and{blocks} must broadcast to {list(counts)}.")
