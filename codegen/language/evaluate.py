"""An expression's tree in float64, with a bound on how far fp32 may stray from it."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from cutlass_codegen.runtime.epilogue import Epilogue, Node

from ..checks.estimate import FP32, Array, Estimate, namespace

_LEAST_NORMAL = 2.0**-126  # of fp32


def _gelu_exponent(x: Array) -> Array:
    return 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _functions(xp: Any) -> dict[str, Callable[..., Array]]:
    def erf(x: Array) -> Array:
        if xp is not numpy:
            return xp.erf(x)
        return numpy.fromiter(map(math.erf, x.flat), numpy.float64, x.size).reshape(x.shape)  # NumPy has none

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
        "gelu_tanh": lambda x: x * sigmoid(_gelu_exponent(x)),  # the usual 1 + tanh cancels where x is very negative
        "silu": lambda x: x * sigmoid(x),
        "hardswish": lambda x: x * xp.clip(x + 3, 0, 6) / 6,
        "clamp": lambda x, low, high: xp.minimum(xp.maximum(x, low), high),
        "where": lambda condition, x, y: xp.where(condition != 0, x, y),
        "scaled": lambda scale, x: xp.where(scale == 0, 0.0, scale * x),
    }


def constant(like: Array, value: Array) -> Array:
    """A number, or an array of one, as fp32 holds it."""
    xp, value = namespace(like), float(value.reshape(-1)[0] if hasattr(value, "reshape") else value)
    with numpy.errstate(over="ignore"):
        return xp.asarray([float(numpy.float32(value))], dtype=xp.float64, device=like.device)


class Evaluator:
    def __init__(self, like: Array, epilogue: Epilogue, leaves: Mapping[str, Estimate], sixteen_bit: bool) -> None:
        self._like, self._epilogue, self._leaves, self._sixteen_bit = like, epilogue, leaves, sixteen_bit
        self._xp = namespace(like)
        self._functions = _functions(self._xp)

    def evaluate(self, node: Node) -> Estimate:
        xp = self._xp
        if node.op == "number":
            return Estimate(constant(self._like, float(node.text)), None)
        if not node.args:
            return self._leaves[node.text]
        scaled = self._epilogue.scale_of(node)
        function = self._functions["scaled" if scaled else node.op]
        args = [self.evaluate(arg) for arg in scaled or node.args]
        values = [arg.value for arg in args]
        value = function(*values)
        error = 8 * FP32 * xp.abs(value) + 4 * FP32 * _LEAST_NORMAL  # subnormal results have fewer bits
        for index, arg in enumerate(args):  # how far each argument's own error can move the result
            if arg.error is not None:
                ends = (
                    function(*values[:index], arg.value + step, *values[index + 1 :])
                    for step in (-arg.error, arg.error)
                )
                error = error + xp.nan_to_num(xp.fmax(*(xp.abs(end - value) for end in ends)))
        if node.op == "gelu":
            error = error + 4 * FP32 * xp.abs(values[0])
        elif node.op == "gelu_tanh" and node is self._epilogue.tree and self._sixteen_bit:
            error = error + xp.abs(values[0]) / 4096
        elif node.op in ("gelu_tanh", "silu", "sigmoid"):
            # The exponent is rounded before it is raised, which shows where it is negative. A sigmoid that is below
            # fp32's normal numbers becomes 0.
            exponent = _gelu_exponent(values[0]) if node.op == "gelu_tanh" else values[0]
            flushed = _LEAST_NORMAL * 2 * (1 if node.op == "sigmoid" else xp.clip(xp.abs(values[0]), 0, 128))
            error = error + FP32 * xp.abs(value) * 6 * xp.clip(-exponent, 0, 128) + flushed
        return Estimate(value, error)
