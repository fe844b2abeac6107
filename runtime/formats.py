"""How a product's inputs are multiplied: their dtypes, and the precision that was asked for."""

from typing import NamedTuple

from .core.errors import ArgumentError, ArgumentTypeError
from .dtypes import DTYPES

PRECISIONS = ("full", "tf32", "fast")
_FP8 = ("e4m3", "e5m2")
_CODE_BITS = {"int4": 4, "int8": 8}


class Format(NamedTuple):
    a: str
    b: str
    precision: str = "full"
    group: int | None = None  # the rows of a quantized B that share factors, up to a stage's 128

    @staticmethod
    def checked(
        a: str, b: str, precision: object, names: tuple[str, str] = ("a", "b"), group: int | None = None
    ) -> "Format":
        quantized = group and a in ("fp16", "bf16") and b in _CODE_BITS
        if not (quantized or a == b not in ("int4", "int32") or {a, b} <= {*_FP8}):
            raise ArgumentTypeError(
                f"{names[0]} is {a} and {names[1]} is {b}; they must both be fp16, bf16, fp32 or int8, or each be fp8."
                f" Beside fp16 or bf16, {names[1]} may also be a quantized weight, of int4 or int8."
            )
        allowed = ("full", *("tf32",) * (a == "fp32"), *("fast",) * (a in _FP8))
        if precision is not None and precision not in allowed:
            raise ArgumentError(f"precision is {precision!r}, and for {a} must be {' or '.join(map(repr, allowed))}.")
        return Format(a, b, str(precision or "full"), group if quantized else None)

    @property
    def size(self) -> int:
        return DTYPES[self.a].size

    @property
    def bits(self) -> int:
        """Of B's codes, or 0 if it is not quantized."""
        return _CODE_BITS[self.b] if self.group else 0

    @property
    def b_size(self) -> float:
        """With its share of two factors."""
        return self.bits / 8 + 4 / self.group if self.group else self.size

    @property
    def split(self) -> bool:
        """Into tf32 parts, which takes three products."""
        return (self.a, self.precision) == ("fp32", "full")

    @property
    def promotes(self) -> bool:
        """Each stage is summed on its own, and then added in fp32."""
        return self.split or (self.a in _FP8 and self.precision == "full")

    @property
    def integer(self) -> bool:
        return self.a == "int8"

    @property
    def stored(self) -> tuple[str, str]:
        """As tensor cores read them."""
        return ("tf32", "tf32") if self.a == "fp32" else (self.a, self.a if self.group else self.b)

    @property
    def default_out(self) -> str:
        return "bf16" if self.a in _FP8 else "int32" if self.integer else self.a

    @property
    def name(self) -> str:
        if self.precision == "tf32":
            return "tf32"
        b = self.b + f"g{self.group}" * bool(self.group)
        return "_".join([self.a, *[b] * (b != self.a), *["fast"] * (self.precision == "fast")])
