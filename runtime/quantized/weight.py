"""A weight matrix, or a stack of them, as small integers and each group's factors."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..core.errors import ArgumentError, ArgumentTypeError, WeightFileError
from ..dtypes import dtype_name
from ..frameworks import framework_of
from ..integers import ceil_div
from . import arrays, checkpoints, files, float4
from .arrays import Array
from .layout import GROUP_SIZES, TERMS, Layout

GroupSize = int | Literal["auto"] | None


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """`(codes - zeros) * scales + offsets`, for `[..., K, N]`. Made by `Library.quantize`, or by a method here.

    The codes of MXFP4 and NVFP4 stand for 4-bit floats, and have only scales.
    """

    # These are not public: their layout may change between releases.
    _words: Array
    _factors: Array
    _order: Array | None  # which row of the weight each stored one is, if they had to be sorted by group
    _layout: Layout
    _multipliers: Array | None = None  # of 4-bit floats

    @staticmethod
    def from_codes(
        codes: Array,
        scales: Array,
        *,
        zeros: Array | None = None,
        offsets: Array | None = None,
        bits: int = 4,
        group_size: GroupSize = "auto",
        g_idx: Array | None = None,
        dtype: object = None,
    ) -> "QuantizedWeight":
        """`codes` are `[..., K, N]` and the factors `[..., G, N]`. `g_idx` has each row's group, if not in order."""
        given = {name: x for name, x in zip(TERMS, (zeros, scales, offsets), strict=True) if x is not None}
        xp = arrays.namespace(codes=codes, g_idx=g_idx, **given)
        if codes is None or scales is None or not arrays.is_integer(codes):
            raise ArgumentTypeError("codes must be an array of integers, and scales an array.")
        if group_size == "auto":
            group_size = _group_size(codes.shape, scales.shape)
        layout = Layout.checked(codes.shape, bits, None if group_size == -1 else group_size, tuple(given))
        if dtype_name(codes.dtype) in ("uint16", "uint32", "uint64"):  # torch can do little else with these
            codes = arrays.cast(codes, "int32" if codes.dtype.itemsize < 8 else "int64")
        if 0 not in codes.shape and not 0 <= int(xp.min(codes)) <= int(xp.max(codes)) < 2**bits:
            raise ArgumentError(f"codes of {bits} bits must be from 0 to {2**bits - 1}.")
        if (wanted := dtype_name(scales.dtype if dtype is None else dtype)) not in ("fp16", "bf16"):
            raise ArgumentTypeError(f"the scales would be {wanted}. Pass dtype=, the activations' fp16 or bf16.")
        planes = [_plane(name, x, wanted, layout) for name, x in given.items()]
        codes, order = arrays.cast(codes, "int32"), _order(g_idx, layout)
        if order is not None:
            codes = _rows(codes, order)
        framework_of(codes)  # which tells JAX of this class
        return QuantizedWeight(layout.pack(codes), layout.pack_factors(planes), order, layout)

    @staticmethod
    def from_awq(
        qweight: Array, qzeros: Array, scales: Array, *, group_size: GroupSize = "auto", dtype: object = None
    ) -> "QuantizedWeight":
        """One layer of a checkpoint in AutoAWQ's GEMM layout."""
        codes, zeros = checkpoints.awq(qweight, qzeros, scales)
        return QuantizedWeight.from_codes(codes, scales, zeros=zeros, group_size=group_size, dtype=dtype)

    @staticmethod
    def from_gptq(
        qweight: Array,
        qzeros: Array,
        scales: Array,
        g_idx: Array | None = None,
        *,
        bits: int = 4,
        checkpoint_format: str = "gptq",
        group_size: GroupSize = "auto",
        dtype: object = None,
    ) -> "QuantizedWeight":
        """One layer of a GPTQ checkpoint. The options are those of its quantization config."""
        codes, zeros = checkpoints.gptq(qweight, qzeros, scales, bits, checkpoint_format)
        return QuantizedWeight.from_codes(
            codes, scales, zeros=zeros, bits=bits, group_size=group_size, g_idx=g_idx, dtype=dtype
        )

    @staticmethod
    def from_mxfp4(blocks: Array, scales: Array) -> "QuantizedWeight":
        """From uint8 `[..., N, K/32, 16]`, and uint8 `[..., N, K/32]` that multiply by 2^(s - 127), as in gpt-oss."""
        return of_floats(float4.of_mxfp4(blocks, scales))

    @staticmethod
    def from_nvfp4(
        codes: Array, scales: Array, *, multiplier: Array | None = None, divisor: Array | None = None
    ) -> "QuantizedWeight":
        """From uint8 `[..., N, K/2]`, e4m3 `[..., N, K/16]`, and a factor for all, each matrix or each column."""
        return of_floats(float4.of_nvfp4(codes, scales, multiplier, divisor))

    @staticmethod
    def load(path: str | os.PathLike[str], *, library: str = "torch", device: Any = None) -> "QuantizedWeight":
        """The one weight of a file."""
        if len(weights := load_weights(path, library=library, device=device)) != 1:
            raise WeightFileError(f"{path} holds {len(weights)} weights. Use runtime.load_weights.")
        return next(iter(weights.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        save_weights(path, {"weight": self})

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def bits(self) -> int:
        return self._layout.bits

    @property
    def group_size(self) -> int | None:
        return self._layout.group_size

    @property
    def dtype(self) -> Any:
        """Of its factors, and of the activations that it takes. None for 4-bit floats, which take fp16 and bf16."""
        return None if self._layout.kind else self._factors.dtype

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self._words, self._factors, self._order, self._multipliers) if x is not None)

    @property
    def scales(self) -> Array:
        return float4.scales_of(self._floats()) if self._layout.kind else self._term("scales")

    @property
    def zeros(self) -> Array | None:
        return self._term("zeros")

    @property
    def offsets(self) -> Array | None:
        return self._term("offsets")

    @property
    def g_idx(self) -> Array | None:
        """Each row's group, unless they are in order."""
        return None if self._order is None else arrays.cast(self._places() // self._layout.group_rows, "int32")

    def codes(self) -> Array:
        """Unpacked, as int32."""
        return self._floats().codes if self._layout.kind else self._unsorted(self._layout.unpack(self._words))

    def dequantize(self) -> Array:
        """The weights that a product multiplies by. Those of 4-bit floats are in fp32."""
        if self._layout.kind:
            return float4.values_of(self._floats(), self._layout)
        xp, layout = arrays.namespace(words=self._words), self._layout
        groups = arrays.positions(layout.shape[-2], self._words) // layout.group_rows
        zeros, scales, offsets = (
            0 if x is None else xp.take(arrays.cast(x, "fp32"), groups, axis=-2) for x in map(self._term, TERMS)
        )
        values = (arrays.cast(layout.unpack(self._words), "fp32") - zeros) * scales + offsets
        return self._unsorted(arrays.cast(values, dtype_name(self.dtype)))

    def to(self, device: Any) -> "QuantizedWeight":
        """On another device of the same library."""
        from array_api_compat import to_device

        held = {
            name: x
            for name in ("_words", "_factors", "_order", "_multipliers")
            if (x := getattr(self, name)) is not None
        }
        moved = {name: to_device(x, device) for name, x in held.items()}
        if any(x.dtype != held[name].dtype for name, x in moved.items()):
            raise ArgumentTypeError("to() takes a device. For another dtype, make the weight again with dtype=.")
        return replace(self, **moved)

    def __repr__(self) -> str:
        sizes = f"shape={list(self.shape)}, bits={self.bits}, group_size={self.group_size}"
        return f"QuantizedWeight({sizes}, {self._layout.kind or 'dtype=' + dtype_name(self.dtype)})"

    def _floats(self) -> float4.Plain:
        return float4.unpack(self._words, self._factors, self._multipliers, self._layout)

    def _term(self, name: str) -> Array | None:
        terms = self._layout.terms
        return self._factors[..., terms.index(name), : self.shape[-1]] if name in terms else None

    def _places(self) -> Array:
        return arrays.namespace(order=self._order).argsort(self._order, axis=-1)

    def _unsorted(self, rows: Array) -> Array:
        return rows if self._order is None else _rows(rows, self._places())


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, QuantizedWeight]) -> None:
    """Writes any number of named weights to one file, which is replaced only once it is whole."""
    if not isinstance(weights, Mapping) or any(
        not (isinstance(name, str) and isinstance(x, QuantizedWeight)) for name, x in weights.items()
    ):
        raise ArgumentTypeError("weights must map names to QuantizedWeights.")

    def stored(weight: QuantizedWeight) -> files.Stored:
        if weight._layout.kind:
            _, codes, scales, multipliers = weight._floats()
            parts = {"scales": scales} | ({} if multipliers is None else {"multipliers": multipliers})
            return files.Stored(weight._layout, codes, parts)
        others = {key: x for key in (*TERMS, "g_idx") if (x := getattr(weight, key)) is not None}
        return files.Stored(weight._layout, weight.codes(), others)

    files.write(path, ((name, stored(weight)) for name, weight in weights.items()))


def load_weights(
    path: str | os.PathLike[str], *, library: str = "torch", device: Any = None
) -> dict[str, QuantizedWeight]:
    """A file's weights, in arrays of torch, cupy, jax or numpy. The default device is the library's current GPU."""

    def weight(stored: files.Stored) -> QuantizedWeight:
        layout, codes, others = stored
        if layout.kind:
            return of_floats(float4.Plain(layout.kind, codes, **others))
        return QuantizedWeight.from_codes(codes, bits=layout.bits, group_size=layout.group_size, **others)

    return files.read(path, library, device, weight)


def of_floats(plain: float4.Plain) -> QuantizedWeight:
    words, factors, multipliers, layout = float4.pack(plain)
    framework_of(words)  # which tells JAX of this class
    return QuantizedWeight(words, factors, None, layout, multipliers)


def _all(condition: Array) -> bool:
    return bool(condition.all())


def _rows(matrices: Array, indices: Array) -> Array:
    """The rows of each matrix, by its own indices."""
    xp, (*batch, depth, columns) = arrays.namespace(matrices=matrices), matrices.shape
    starts = xp.reshape(arrays.positions(math.prod(batch), indices) * depth, (*batch, 1))
    flat = xp.take(
        xp.reshape(matrices, (math.prod(batch) * depth, columns)), xp.reshape(indices + starts, (-1,)), axis=0
    )
    return xp.reshape(flat, tuple(matrices.shape))


def _group_size(codes: tuple[int, ...], scales: tuple[int, ...]) -> int | None:
    """At most one size gives this many groups. Where they could also be whole groups of another size, it is a guess."""
    if min(len(codes), len(scales)) < 2 or (groups := scales[-2]) <= 1:
        return None
    depth = codes[-2]
    for size in GROUP_SIZES:
        if ceil_div(depth, size) == groups and (depth % groups or depth == size * groups):
            return size
    raise ArgumentError(
        f"{groups} groups of {depth} rows do not tell their size. Pass group_size=: 32, 64, 128 or 256."
    )


def _plane(name: str, given: Array, dtype: str, layout: Layout) -> Array:
    if tuple(given.shape) != (wanted := (*layout.shape[:-2], layout.groups, layout.shape[-1])):
        raise ArgumentError(
            f"{name} has shape {list(given.shape)}, and codes of {list(layout.shape)} with"
            f" group_size={layout.group_size} need {list(wanted)}."
        )
    xp, exact = (
        arrays.namespace(given=given),
        arrays.cast(given.detach() if hasattr(given, "detach") else given, "fp32"),
    )
    stored = arrays.cast(plane := arrays.cast(exact, dtype), "fp32")
    if not arrays.finite(stored):
        raise ArgumentError(f"{name} holds a NaN, or a value that is infinite in {dtype}.")
    if name == "zeros" and not _all((xp.round(stored) == exact) & (exact >= 0) & (exact <= 2**layout.bits)):
        raise ArgumentError(
            f"zeros must be whole numbers from 0 to {2**layout.bits} that {dtype} holds. Give any others as offsets."
        )
    return plane


def _order(g_idx: Array | None, layout: Layout) -> Array | None:
    if g_idx is None:
        return None
    xp, shape = arrays.namespace(g_idx=g_idx), layout.shape[:-1]
    if not arrays.is_integer(g_idx) or tuple(g_idx.shape) not in (shape, shape[-1:]):
        raise ArgumentError(
            f"g_idx is {g_idx.dtype} of shape {list(g_idx.shape)}, and must be integers of {list(shape)}."
        )
    g_idx = arrays.cast(g_idx, "int32")
    in_order = arrays.positions(shape[-1], g_idx) // layout.group_rows
    if _all(g_idx == in_order):
        return None
    if not _all(xp.sort(g_idx, axis=-1) == in_order):
        raise ArgumentError(
            f"g_idx must give {layout.group_rows} rows to each of {layout.groups} groups, though the last may be short."
        )
    return arrays.dense(arrays.cast(xp.argsort(xp.broadcast_to(g_idx, shape), axis=-1, stable=True), "int32"), shape)
