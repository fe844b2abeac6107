"""How a product's inputs are stored and multiplied."""

from typing import NamedTuple

from .core.errors import ArgumentError, ArgumentTypeError
from .dtypes import DTYPES

PRECISIONS = ("full", "tf32", "fast")
_FP8 = ("e4m3", "e5m2")
_CODES = ("int4", "int8")
_FACTOR_BYTES = 4  # that a block of codes typically has: a scale, and a zero or an offset


class Encoding(NamedTuple):
    """How the elements of A or of B are stored."""

    dtype: str
    bits: int
    block: int | None = None  # the elements along K that share a scale, up to a stage's 128; None without scales

    @staticmethod
    def of(dtype: str, block: int | None = None) -> "Encoding":
        return Encoding(dtype, 4 if dtype == "int4" else 8 * DTYPES[dtype].size, block)

    @property
    def bytes(self) -> float:
        """Of one element, with its share of its block's factors."""
        return self.bits / 8 + (_FACTOR_BYTES / self.block if self.block else 0)


class Format(NamedTuple):
    a: Encoding
    b: Encoding
    precision: str = "full"

    @staticmethod
    def of(
        a: str, b: str, precision: object = None, block: int | None = None, names: tuple[str, str] = ("a", "b")
    ) -> "Format":
        """Refuses what no kernel multiplies. `block` counts only if the types say that B is quantized."""
        quantized = block and a in ("fp16", "bf16") and b in _CODES
        if not (quantized or (a == b != "int32" and a in DTYPES) or {a, b} <= {*_FP8}):
            raise ArgumentTypeError(
                f"{names[0]} is {a} and {names[1]} is {b}; they must both be fp16, bf16, fp32 or int8, or each be fp8."
                f" Beside fp16 or bf16, {names[1]} may also be a quantized weight, of int4 or int8."
            )
        allowed = ("full", *("tf32",) * (a == "fp32"), *("fast",) * (a in _FP8))
        if precision is not None and precision not in allowed:
            raise ArgumentError(f"precision is {precision!r}, and for {a} must be {' or '.join(map(repr, allowed))}.")
        return Format(Encoding.of(a), Encoding.of(b, block if quantized else None), str(precision or "full"))

    @property
    def size(self) -> int:
        """The bytes of an element of A. A quantized B is widened to the same before it is multiplied."""
        return self.a.bits // 8

    @property
    def quantized(self) -> bool:
        """Whether B is codes and factors."""
        return self.b.block is not None

    @property
    def split(self) -> bool:
        """Whether fp32 is split into tf32 parts, which takes three products."""
        return self.a.dtype == "fp32" and self.precision == "full"

    @property
    def promotes(self) -> bool:
        """Whether each stage is summed on its own, and then added in fp32."""
        return self.split or (self.a.dtype in _FP8 and self.precision == "full")

    @property
    def integer(self) -> bool:
        return self.a.dtype == "int8"

    @property
    def stored(self) -> tuple[str, str]:
        """The types as tensor cores read them."""
        a = self.a.dtype
        return ("tf32", "tf32") if a == "fp32" else (a, a if self.quantized else self.b.dtype)

    @property
    def default_out(self) -> str:
        return "bf16" if self.a.dtype in _FP8 else "int32" if self.integer else self.a.dtype

    @property
    def name(self) -> str:
        if self.precision == "tf32":
            return "tf32"
        a, b = self.a.dtype, self.b.dtype + f"g{self.b.block}" * self.quantized
        return "_".join([a, *[b] * (b != a), *["fast"] * (self.precision == "fast")])
