"""Encodes TMA descriptors. Each is encoded for address 0, and a launch writes the real address into it."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from . import driver
from .errors import BundleError
from .manifest import Parameter

BYTES = 128
# The driver's name for each type, and its size. TMA rounds what it loads as tf32, and only copies the other types.
_TYPES = {"fp16": ("FLOAT16", 2), "bf16": ("BFLOAT16", 2), "fp32": ("FLOAT32", 4), "tf32": ("TFLOAT32", 4)}
_TYPES |= {"int32": ("INT32", 4)} | dict.fromkeys(("e4m3", "e5m2", "int8"), ("UINT8", 1))
# Drivers up to 13.1 set a bit in the second word that is only safe if the tensor's first 128 KiB are mapped.
_LAST_FAULTY_DRIVER = 13010
_UNSAFE_BIT = 1 << 21
_SAFE_BYTES = 128 * 1024
_REMEMBERED = 64  # descriptors of one encoder. A weight's is needed again at every new batch size.
_BOXES = 1024  # the box at a matrix's edge may have any number of rows

_Words = ctypes.c_uint64 * (BYTES // 8)
_Bytes = ctypes.c_char * BYTES
_uint64 = functools.lru_cache(4096)(cuda.cuuint64_t)


class Im2col(NamedTuple):
    """The pixels that TMA walks. Each tuple is along the width, the height, and any depth."""

    lower: tuple[int, ...]  # from the image's first pixel to the walk's
    upper: tuple[int, ...]  # and from its last to the furthest that the walk may reach
    strides: tuple[int, ...]

    def fits(self, spans: Sequence[int]) -> bool:
        """Whether a descriptor can hold this walk, for a filter that spans this many pixels."""
        reach = 2 ** (16 // len(spans))  # the axes share 16 bits for each of their corners and offsets
        near = all(-reach // 2 <= x < reach // 2 for x in (*self.lower, *self.upper))
        return near and all(x <= 8 for x in self.strides) and all(x <= reach for x in spans)


class Encoder:
    """Encodes the descriptors of one type and swizzle. Tuples start with the innermost axis, whose stride is left out.

    Parameters that share an encoder share its results, so K's descriptors are often V's too.
    """

    @staticmethod
    def key(parameter: Parameter) -> tuple[str, int | None]:
        """The arguments of a parameter's encoder."""
        if not (parameter.box and parameter.dtype and parameter.dtype in _TYPES):
            raise BundleError(f"the manifest does not describe the tensor map '{parameter.name}'.")
        return parameter.dtype, parameter.swizzle

    def __init__(self, dtype: str, swizzle: int | None) -> None:
        name, self._size = _TYPES[dtype]
        self.dtype = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
        self.swizzle = getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}")
        self._interleave = cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
        self._fill = cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
        self._one_line = cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
        self._two_lines = cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
        self.encode = functools.lru_cache(_REMEMBERED)(self._encode)
        self._cached_tail = functools.lru_cache(_BOXES)(self._tail)

    def promotion(self, strides: Sequence[int]) -> cuda.CUtensorMapL2promotion:
        """Fetching a second line ahead helps a stream from memory, unless rows already straddle lines."""
        return self._one_line if strides[0] % 256 else self._two_lines

    def is_small(self, extents: Sequence[int], strides: Sequence[int]) -> bool:
        """Whether the tensor has a gap, or ends, before there are enough bytes for the unsafe bit."""
        covered = extents[0] * self._size
        if covered in strides and covered * extents[1 + strides.index(covered)] >= _SAFE_BYTES:
            return False  # the usual case, which needs no sorting
        for stride, extent in sorted(zip(strides, extents[1:], strict=True)):
            if extent > 1 and stride != covered:
                break
            covered *= extent
        return covered < _SAFE_BYTES

    def _encode(
        self, extents: Sequence[int], strides: Sequence[int], box: Sequence[int], walk: Im2col | None, address: int = 0
    ) -> bytes:
        """`strides` are in bytes. The thread must have a context."""
        tensor = self.dtype, len(extents), address, [*map(_uint64, extents)], [*map(_uint64, strides)]
        encode = cuda.cuTensorMapEncodeIm2col if walk else cuda.cuTensorMapEncodeTiled
        status, encoded = encode(*tensor + self._cached_tail(box, walk, strides[0] % 256))
        if status:
            raise driver.failure(status, f"encoding a tensor map of extents {extents} and strides {strides}")
        pointer = encoded.getPtr()
        if driver.start() <= _LAST_FAULTY_DRIVER and self.is_small(extents, strides):
            _Words.from_address(pointer)[1] &= ~_UNSAFE_BIT
        return _Bytes.from_address(pointer).raw

    def _tail(self, box: Sequence[int], walk: Im2col | None, row_bytes: int) -> tuple[Any, ...]:
        """The driver's other arguments, which a new shape seldom changes."""
        style = self._interleave, self.swizzle, self.promotion((row_bytes,)), self._fill
        if walk:
            return walk.lower, walk.upper, *box[:2], [*map(cuda.cuuint32_t, (1, *walk.strides, 1))], *style
        return [*map(cuda.cuuint32_t, box)], [cuda.cuuint32_t(1)] * len(box), *style


def starts_with_its_address() -> bool:
    """Whether a descriptor's address is its first word, and changes no other.

    The format is opaque, so we ask this driver. If so, a launch sets the address in a tenth of the driver's time.
    """
    encoder, address = Encoder("fp16", 128), 2**46 - 16
    tensor = (64, 8, 8, 64), (128, 1024, 8192), (64, 8, 1, 1)
    return all(
        encoder.encode(*tensor, walk, address) == address.to_bytes(8, "little") + encoder.encode(*tensor, walk)[8:]
        for walk in (None, Im2col((0, 0), (0, 0), (1, 1)))
    )


def set_address(pointer: int, address: int) -> None:
    """Has the driver re-address the descriptor at `pointer`, and keeps its unsafe bit as it was."""
    words = _Words.from_address(pointer)
    mask = words[1] | ~_UNSAFE_BIT
    driver.check(cuda.cuTensorMapReplaceAddress(cuda.CUtensorMap(_ptr=pointer), address), "addressing a tensor map")
    words[1] &= mask
