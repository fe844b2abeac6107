"""A value in float64 with its tolerance, and the element of a result that is furthest from it."""

import math
from typing import Any, NamedTuple

import numpy

Array = Any
FP32 = 2.0**-24
# Of each output type: half the spacing of its values, relatively, and at zero.
ROUNDING = {"fp16": (2.0**-11, 2.0**-25), "bf16": (2.0**-8, 2.0**-126), "fp32": (FP32, 2.0**-126)}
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


def namespace(array: Array) -> Any:
    return numpy if isinstance(array, numpy.ndarray) else __import__("torch")


def product(a: Array, b: Array) -> Estimate:
    """Tensor cores truncate as they accumulate, so the error grows with K. The norms bound the sum of |a| |b|."""
    xp = namespace(a)
    norms = xp.sqrt((a * a).sum(-1))[..., :, None] * xp.sqrt((b * b).sum(-2))[..., None, :]
    return Estimate(a @ b, norms * FP32 * (4 + math.sqrt(a.shape[-1])))


def rounded(exact: Estimate, dtype: str) -> Estimate:
    relative, absolute = ROUNDING[dtype]
    return Estimate(exact.value, exact.error + relative * (abs(exact.value) + exact.error) + absolute)


def worst(got: Array, expected: Estimate, out_dtype: str) -> Mismatch:
    """The element that uses the most of its tolerance. `got` is float64, and not empty."""
    xp = namespace(got)
    value, tolerance = (xp.broadcast_to(x, got.shape) for x in expected)
    with numpy.errstate(all="ignore"):
        overflows = xp.isinf(got) & (xp.sign(got) * value + tolerance >= _LARGEST[out_dtype])
        agrees = (got == value) | (xp.isnan(got) & xp.isnan(value)) | overflows
        ratio = xp.where(agrees, 0.0, xp.nan_to_num(xp.abs(got - value) / tolerance, nan=math.inf))
    index = tuple(int(i) for i in numpy.unravel_index(int(ratio.argmax()), tuple(got.shape)))
    return Mismatch(index, float(got[index]), float((got if agrees[index] else value)[index]), float(tolerance[index]))
