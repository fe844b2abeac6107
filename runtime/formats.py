"""How a product's inputs are stored and multiplied."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .core.errors import ArgumentError, ArgumentTypeError
from .dtypes import BYTES, DTYPES, FP8

PRECISIONS = ("full", "tf32", "fast")
_CODES = ("int4", "int8")
FLOAT4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
SCALED_DEPTH = 128
# The least block with one scale that a kernel takes: 1 or 128 along M or N, by 128 or -1, for all, along K.
ScaleBlock = tuple[int, int]
Scales = tuple[ScaleBlock | None, ScaleBlock | None]  # of A and of B
BY_COLUMN = (1, -1)
_FACTOR_BYTES = 4  # that a block of codes typically has: a scale, and a zero or an offset


class Encoding(NamedTuple):
    """How the elements of A or of B are stored."""

    dtype: str
    bits: int
    block: int | None = None  # the elements along K that share a scale, up to a stage's 128; None without scales

    @staticmethod
    def of(dtype: str, block: int | None = None) -> "Encoding":
        return Encoding(dtype, 4 if dtype in ("int4", *FLOAT4_GROUPS) else 8 * DTYPES[dtype].size, block)

    @property
    def bytes(self) -> float:
        """Of one element, with its share of its block's factors."""
        return self.bits / 8 + ((1 if self.dtype in FLOAT4_GROUPS else _FACTOR_BYTES) / self.block if self.block else 0)


class Format(NamedTuple):
    a: Encoding
    b: Encoding
    precision: str = "full"
    scales: Scales = (None, None)  # 4-bit floats have a multiplier for each column

    @staticmethod
    def of(
        a: str,
        b: str,
        precision: object = None,
        block: int | None = None,
        names: tuple[str, str] = ("a", "b"),
        scales: Scales = (None, None),
    ) -> "Format":
        """Refuses what no kernel multiplies. `block` counts only if the types say that B is quantized."""
        block = FLOAT4_GROUPS.get(b, block)
        quantized = block and (b in (*_CODES, *FLOAT4_GROUPS) if a in ("fp16", "bf16") else a in FP8 and b == "int4")
        if not (quantized or (a == b != "int32" and a in DTYPES) or {a, b} <= {*FP8}):
            raise ArgumentTypeError(
                f"{names[0]} is {a} and {names[1]} is {b}; they must both be fp16, bf16, fp32 or int8, or each be fp8."
                f" Beside fp16 or bf16, {names[1]} may also be a quantized weight, of int4, int8, mxfp4 or nvfp4,"
                " and beside fp8 one of int4."
            )
        allowed = ("full", *("tf32",) * (a == "fp32"), *("fast",) * (a in FP8))
        if precision is not None and precision not in allowed:
            raise ArgumentError(f"precision is {precision!r}, and for {a} must be {' or '.join(map(repr, allowed))}.")
        if any(scales) and a not in BYTES:
            raise ArgumentTypeError(f"{names[0]} is {a}, and only a product of two 8-bit matrices can have scales.")
        scales = (None, BY_COLUMN) if b in FLOAT4_GROUPS else scales
        form = Format(Encoding.of(a), Encoding.of(b, block if quantized else None), str(precision or "full"), scales)
        if form.nibbles and (form.by_stage or scales[1]):
            raise ArgumentTypeError(
                f"beside a quantized weight, {names[0]} can have a scale for each row or for all, and no others."
                " Use block=(1, -1)."
            )
        return form._replace(precision="full") if form.by_stage or form.nibbles else form

    def serves(self, other: "Format") -> bool:
        """Whether a kernel of this format takes a call of that one. Small blocks can stand for larger ones."""
        return self[:-1] == other[:-1] and all(
            x == y or bool(x and y and (y[1] < 0 if x[1] < 0 else x[0] <= y[0]))
            for x, y in zip(self.scales, other.scales, strict=True)
        )

    @property
    def scale_keys(self) -> dict[str, list[int]]:
        """As a config has them, where B is `[K, N]`."""
        a, b = (None, None) if self.float4 else self.scales
        return ({"a": [*a]} if a else {}) | ({"b": [*b[::-1]]} if b else {})

    @property
    def scaled(self) -> bool:
        return any(self.scales)

    @property
    def by_stage(self) -> bool:
        """Whether any scales change along K."""
        return any(block[1] > 0 for block in self.scales if block)

    @property
    def float4(self) -> bool:
        return self.b.dtype in FLOAT4_GROUPS

    @property
    def size(self) -> int:
        """The bytes of an element of A. A quantized B is given the same before it is multiplied."""
        return self.a.bits // 8

    @property
    def quantized(self) -> bool:
        """Whether B is codes and factors."""
        return self.b.block is not None

    @property
    def nibbles(self) -> bool:
        """Whether fp8 is multiplied by 4-bit codes as they are."""
        return self.quantized and self.size == 1

    @property
    def split(self) -> bool:
        """Whether fp32 is split into tf32 parts, which takes three products."""
        return self.a.dtype == "fp32" and self.precision == "full"

    @property
    def promotes(self) -> bool:
        """Whether each stage is summed on its own, and then added in fp32."""
        return self.split or self.by_stage or (self.a.dtype in FP8 and self.precision == "full")

    @property
    def integer(self) -> bool:
        return self.a.dtype == "int8"

    @property
    def integer_sums(self) -> bool:
        """Whether the epilogue is given integers."""
        return self.integer and not self.scaled

    @property
    def stored(self) -> tuple[str, str]:
        """The types as tensor cores read them."""
        a = self.a.dtype
        return (
            ("tf32", "tf32") if a == "fp32" else (a, "e4m3" if self.nibbles else a if self.quantized else self.b.dtype)
        )

    @property
    def default_out(self) -> str:
        return "int32" if self.integer_sums else "bf16" if self.size == 1 else self.a.dtype

    @property
    def name(self) -> str:
        if self.precision == "tf32":
            return "tf32"
        a, b = self.a.dtype, self.b.dtype + f"g{self.b.block}" * (self.quantized and not self.float4)
        scales = (f"{key}{x}x{y}".replace("-1", "K") for key, (x, y) in self.scale_keys.items())
        return "_".join([a, *[b] * (b != a), *scales, *["fast"] * (self.precision == "fast")])


def scales_in(keys: Mapping[str, Sequence[int]]) -> Scales:
    """What a kernel must take for these blocks of `a [M, K]` and `b [K, N]`, as a config or a manifest has them."""

    def least(extent: int, depth: int, may_be_wide: bool) -> ScaleBlock:
        wide = may_be_wide and depth > 0 and (extent < 0 or extent % SCALED_DEPTH == 0)
        return SCALED_DEPTH if wide else 1, min(depth, SCALED_DEPTH)

    a, b = keys.get("a"), keys.get("b")
    return least(a[0], a[1], False) if a else None, least(b[1], b[0], True) if b else None


def takes_depth(depth: int) -> bool:
    """Of a block of scales."""
    return depth < 0 or (depth >= SCALED_DEPTH and depth.bit_count() == 1)
