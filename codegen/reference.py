"""What a kernel should give: the epilogue's tree in float64, with a bound on how far fp32 may stray from it.

The arrays may be NumPy's or torch's.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from runtime.epilogue import Epilogue, Node

Array = Any
_FP32 = 2.0**-24
# Of each output type: half the spacing of its values, relatively, and at zero.
_ROUNDING = {"fp16": (2.0**-11, 2.0**-25), "bf16": (2.0**-8, 2.0**-126), "fp32": (_FP32, 2.0**-126)}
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


def _namespace(array: Array) -> Any:
    return numpy if isinstance(array, numpy.ndarray) else __import__("torch")


def _functions(xp: Any) -> dict[str, Callable[..., Array]]:
    def erf(x: Array) -> Array:
        return __import__("scipy.special").special.erf(x) if xp is numpy else xp.erf(x)

    def sigmoid(x: Array) -> Array:
        return 1 / (1 + xp.exp(-x))

    def comparison(test: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
        return lambda x, y: xp.asarray(test(x, y), dtype=xp.float64)

    tests = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
    return {
        **{symbol: comparison(test) for symbol, test in {**tests, "!=": operator.ne}.items()},
        **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
        **{"neg": operator.neg, "min": xp.minimum, "max": xp.maximum, "sigmoid": sigmoid},
        **{name: getattr(xp, name) for name in ("tanh", "exp", "log", "sqrt", "abs")},
        "relu": lambda x: xp.clip(x, 0, None),
        "relu6": lambda x: xp.clip(x, 0, 6),
        "leaky_relu": lambda x, slope: xp.where(x > 0, x, x * slope),
        "gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
        "gelu_tanh": lambda x: 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "silu": lambda x: x * sigmoid(x),
        "hardswish": lambda x: x * xp.clip(x + 3, 0, 6) / 6,
        "clamp": lambda x, low, high: xp.minimum(xp.maximum(x, low), high),
        "where": lambda condition, x, y: xp.where(condition != 0, x, y),
        "scaled": lambda scale, x: xp.where(scale == 0, 0.0, scale * x),
    }


def gemm(a: Array, b: Array, epilogue: Epilogue, operands: Mapping[str, Array], out_dtype: str) -> Estimate:
    """All arrays are float64. The error is what rounding can explain, element by element."""
    xp = _namespace(a)
    # Tensor cores truncate as they accumulate, so the error grows with K. The norms bound the sum of |a| |b|.
    norms = xp.sqrt((a * a).sum(-1))[..., :, None] * xp.sqrt((b * b).sum(-2))[..., None, :]
    product = Estimate(a @ b, norms * _FP32 * (4 + math.sqrt(a.shape[-1])))
    half = b.shape[-1] // 2
    leaves = {"acc": product}
    if epilogue.gated:
        leaves = {
            "gate": Estimate(*(x[..., :half] for x in product)),
            "up": Estimate(*(x[..., half:] for x in product)),
        }
    for name, kind in epilogue.operands:
        x = operands[name]
        if kind in ("scalar", "device_scalar"):
            x = _constant(a, float(x if kind == "scalar" else x.reshape(-1)[0]))
        leaves[name] = Estimate(x[..., None, :] if kind == "column" else x[..., None] if kind == "row" else x, None)
    with numpy.errstate(all="ignore"):
        value, error = _Evaluator(a, epilogue, leaves, out_dtype != "fp32").evaluate(epilogue.tree)
        relative, absolute = _ROUNDING[out_dtype]
        return Estimate(value, error + relative * (xp.abs(value) + error) + absolute)


def _constant(like: Array, value: float) -> Array:
    xp = _namespace(like)
    with numpy.errstate(over="ignore"):
        return xp.asarray([float(numpy.float32(value))], dtype=xp.float64, device=like.device)


class _Evaluator:
    def __init__(self, like: Array, epilogue: Epilogue, leaves: Mapping[str, Estimate], sixteen_bit: bool) -> None:
        self._like, self._epilogue, self._leaves, self._sixteen_bit = like, epilogue, leaves, sixteen_bit
        self._xp = _namespace(like)
        self._functions = _functions(self._xp)

    def evaluate(self, node: Node) -> Estimate:
        xp = self._xp
        if node.op == "number":
            return Estimate(_constant(self._like, float(node.text)), None)
        if not node.args:
            return self._leaves[node.text]
        scaled = self._epilogue.scale_of(node)
        function = self._functions["scaled" if scaled else node.op]
        args = [self.evaluate(arg) for arg in scaled or node.args]
        values = [arg.value for arg in args]
        value = function(*values)
        error = 8 * _FP32 * xp.abs(value)
        for index, arg in enumerate(args):  # how far each argument's own error can move the result
            if arg.error is not None:
                ends = (
                    function(*values[:index], arg.value + step, *values[index + 1 :])
                    for step in (-arg.error, arg.error)
                )
                error = error + xp.nan_to_num(xp.fmax(*(xp.abs(end - value) for end in ends)))
        if node.op == "gelu":
            error = error + 4 * _FP32 * xp.abs(values[0])
        elif node.op == "gelu_tanh" and node is self._epilogue.tree and self._sixteen_bit:
            error = error + xp.abs(values[0]) / 4096
        elif node.op in ("gelu_tanh", "silu", "sigmoid"):  # the exponent is rounded before it is raised
            error = error * (1 + xp.abs(values[0]) / 4)
        return Estimate(value, error)


def worst(got: Array, expected: Estimate, out_dtype: str) -> Mismatch:
    """The element that uses the most of its tolerance. `got` is float64, and not empty."""
    xp = _namespace(got)
    value, tolerance = (xp.broadcast_to(x, got.shape) for x in expected)
    with numpy.errstate(all="ignore"):
        overflows = xp.isinf(got) & (xp.sign(got) * value + tolerance >= _LARGEST[out_dtype])
        agrees = (got == value) | (xp.isnan(got) & xp.isnan(value)) | overflows
        ratio = xp.where(agrees, 0.0, xp.nan_to_num(xp.abs(got - value) / tolerance, nan=math.inf))
    index = tuple(int(i) for i in numpy.unravel_index(int(ratio.argmax()), tuple(got.shape)))
    return Mismatch(index, float(got[index]), float((got if agrees[index] else value)[index]), float(tolerance[index]))
