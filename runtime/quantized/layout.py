"""How a quantized weight lies in memory, which is as `sm90/quantized_operand.cuh` reads it whatever the tile."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.errors import ArgumentError
from ..formats import FLOAT4_GROUPS
from ..integers import ceil_div, is_whole, round_up
from . import arrays
from .arrays import Array

GROUP_SIZES = (32, 64, 128, 256)
TERMS = ("zeros", "scales", "offsets")
STAGE = 128  # rows, to a multiple of which the codes are padded
SLAB_WORDS = 16  # of one column
_KINDS = ("", *FLOAT4_GROUPS)
_PITCH = 64  # a row of factors starts on a line


class Layout(NamedTuple):
    shape: tuple[int, ...]  # [..., K, N]
    bits: int
    group_size: int | None  # None for a whole column
    terms: tuple[str, ...]  # those of TERMS that it has
    kind: str = ""  # mxfp4 or nvfp4, unless the codes are integers

    @staticmethod
    def checked(shape: tuple[int, ...], bits: Any, group_size: Any, terms: tuple[str, ...]) -> "Layout":
        if len(shape) < 2 or any(size > 2**30 for size in (*shape, math.prod(shape[:-2]))):
            raise ArgumentError(f"the weight has shape {list(shape)}, and must be [..., K, N], each up to 2^30.")
        if not is_whole(bits, 2, 16):
            raise ArgumentError(f"bits is {bits!r}, and must be a whole number from 2 to 16.")
        if group_size is not None and not (is_whole(group_size, 1) and group_size in GROUP_SIZES):
            raise ArgumentError(f"group_size is {group_size!r}, and must be 32, 64, 128, 256, or None for a column.")
        return Layout(tuple(shape), int(bits), group_size and int(group_size), terms)

    def as_integers(self) -> list[int]:
        """For a custom op of torch."""
        terms = sum([1 << TERMS.index(term) for term in self.terms])
        return [*self.shape, self.bits, self.group_size or 0, terms, _KINDS.index(self.kind)]

    @staticmethod
    def from_integers(integers: Sequence[int]) -> "Layout":
        *shape, bits, group_size, terms, kind = integers
        present = tuple(term for index, term in enumerate(TERMS) if int(terms) >> index & 1)
        return Layout(tuple(shape), int(bits), int(group_size) or None, present, _KINDS[int(kind)])

    @property
    def width(self) -> int:
        """The bits that a code is stored in."""
        return next(width for width in (4, 8, 16) if self.bits <= width)

    @property
    def group_rows(self) -> int:
        return self.group_size or max(self.shape[-2], 1)

    @property
    def groups(self) -> int:
        return ceil_div(self.shape[-2], self.group_rows)

    @property
    def slabs(self) -> int:
        return ceil_div(self.shape[-2], STAGE) * self.width // 4

    @property
    def words_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.slabs, self.shape[-1], SLAB_WORDS)

    @property
    def factors_shape(self) -> tuple[int, ...]:
        """The scales of 4-bit floats are bytes, which go four groups to a word."""
        rows = self.slabs * STAGE // (4 * self.group_rows) if self.kind else self.groups
        return (*self.shape[:-2], rows, len(self.terms), round_up(self.shape[-1], _PITCH))

    def pack_factors(self, planes: list[Array]) -> Array:
        stacked = arrays.namespace(scales=planes[0]).stack(planes, axis=-2)
        return arrays.dense(arrays.padded(stacked, -1, _PITCH), self.factors_shape)

    def pack(self, codes: Array) -> Array:
        """A slab's rows go by word, pair, thread and half. A column has them by thread, word, half and pair."""
        xp, pairs = arrays.namespace(codes=codes), 16 // self.width
        if extra := -self.shape[-2] % STAGE:  # these meet zeros, and must be finite as the last row is
            codes = xp.concat(
                [codes, xp.broadcast_to(codes[..., -1:, :], (*self.shape[:-2], extra, self.shape[-1]))], axis=-2
            )
        codes = codes ^ self._sign
        rows = xp.reshape(codes, (math.prod(self.words_shape[:-2]), 4, pairs, 4, 2, self.shape[-1]))
        fields = (rows[:, :, pair, :, half] for half, pair in itertools.product(range(2), range(pairs)))
        return arrays.dense(xp.permute_dims(arrays.joined(fields, self.width), (0, 3, 2, 1)), self.words_shape)

    def unpack(self, words: Array) -> Array:
        xp, pairs, (*batch, depth, columns) = arrays.namespace(words=words), 16 // self.width, self.shape
        fields = arrays.split(words, self.width, -1) ^ self._sign
        fields = xp.reshape(fields, (math.prod(self.words_shape[:-2]), columns, 4, 4, 2, pairs))
        rows = xp.permute_dims(fields, (0, 3, 5, 2, 4, 1))
        return xp.reshape(rows, (*batch, self.slabs * 32 * pairs, columns))[..., :depth, :]

    @property
    def _sign(self) -> int:
        """Bytes are stored less 128, as CUTLASS converts them."""
        return 128 * (self.width == 8)
