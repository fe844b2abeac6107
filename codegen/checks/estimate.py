"""A value in float64 with its tolerance, and the element of a result that is furthest from it.

The arrays may be NumPy's or torch's.
"""

import math
from typing import Any, NamedTuple

import numpy

from cutlass_codegen.runtime.formats import Format

Array = Any
FP32 = 2.0**-24
# Of each output type: half the spacing of its values, relatively, and at zero.
ROUNDING = {"fp16": (2.0**-11, 2.0**-25), "bf16": (2.0**-8, 2.0**-126), "fp32": (FP32, 2.0**-126)}
ROUNDING |= {"e4m3": (2.0**-4, 2.0**-10), "e5m2": (2.0**-3, 2.0**-17), "int8": (0.0, 0.5), "int32": (0.0, 0.5)}
_SATURATION = {"e4m3": (-448, 448), "e5m2": (-57344, 57344), "int8": (-128, 127), "int32": (-(2**31), 2**31 - 1)}
_LARGEST = {"fp16": 65504.0, "bf16": 3.38e38, "fp32": 3.4e38}


class Estimate(NamedTuple):
    value: Array
    error: Array


class Mismatch(NamedTuple):
    at: tuple[int, ...]
    got: float
    expected: float
    tolerance: float

    @property
    def ratio(self) -> float:
        """Over 1 is a failure."""
        if self.got == self.expected or (math.isnan(self.got) and math.isnan(self.expected)):
            return 0.0
        ratio = abs(self.got - self.expected) / self.tolerance
        return math.inf if math.isnan(ratio) else ratio

    def moved(self, axis: int, start: int) -> "Mismatch":
        """As part of a whole result, if it was found in a part that starts at `start` along this axis."""
        at = list(self.at)
        at[axis] += start
        return self._replace(at=tuple(at))


def namespace(array: Array) -> Any:
    return numpy if isinstance(array, numpy.ndarray) else __import__("torch")


def wide(array: Array) -> Array:
    return namespace(array).asarray(array, dtype=namespace(array).float64)


def product(a: Array, b: Array, form: Format | None = None) -> Estimate:
    """Tensor cores truncate as they accumulate, so the error grows with K. The norms bound the sum of |a| |b|."""
    xp, value, depth = namespace(a), a @ b, a.shape[-1]
    if form and form.integer_sums:
        return Estimate(value, 0 * value)
    norms = xp.sqrt((a * a).sum(-1))[..., :, None] * xp.sqrt((b * b).sum(-2))[..., None, :]
    error = norms * FP32 * (4 + math.sqrt(depth) + 32 / math.sqrt(max(depth, 1)) * bool(form and form.split))
    if form and (
        form.precision == "tf32" or (form.size == 1 and not form.integer)
    ):  # each term loses bits, and the losses are independent
        typical = xp.sqrt((a * a) @ (b * b))
        # 4-bit codes are not centred on zero, and are not rounded to 16 bits as the reference's weights are.
        growth = 4 if form.nibbles else 1 + depth / 256 * (form.precision == "fast")
        error = error + 2.0**-10 * (abs(value) + 4 * typical) * growth
    return Estimate(value, error)


def rounded(exact: Estimate, dtype: str) -> Estimate:
    relative, absolute = ROUNDING[dtype]
    value = namespace(exact.value).clip(exact.value, *_SATURATION[dtype]) if dtype in _SATURATION else exact.value
    return Estimate(value, exact.error + relative * (abs(value) + exact.error) + absolute)


def worst(got: Array, expected: Estimate, out_dtype: str) -> Mismatch:
    """The element that uses the most of its tolerance. `got` is float64, and not empty."""
    xp = namespace(got)
    value, tolerance = (xp.broadcast_to(x, got.shape) for x in expected)
    with numpy.errstate(all="ignore"):
        overflows = xp.isinf(got) & (xp.sign(got) * value + tolerance >= _LARGEST.get(out_dtype, math.inf))
        agrees = (got == value) | (xp.isnan(got) & xp.isnan(value)) | overflows
        ratio = xp.where(agrees, 0.0, xp.nan_to_num(xp.abs(got - value) / tolerance, nan=math.inf))
    index = tuple(int(i) for i in numpy.unravel_index(int(ratio.argmax()), tuple(got.shape)))
    return Mismatch(index, float(got[index]), float((got if agrees[index] else value)[index]), float(tolerance[index]))
