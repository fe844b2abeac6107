"""An expression's tree in float64, with a bound on how far fp32 may stray from it."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from cutlass_codegen.runtime.epilogue import Epilogue, Node, rotation_of

from ..checks.estimate import FP32, ROUNDING, Array, Estimate, namespace, wide
from .integers import Integers

_LEAST_NORMAL = 2.0**-126  # of fp32


def _gelu_exponent(x: Array) -> Array:
    return 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _functions(xp: Any) -> dict[str, Callable[..., Array]]:
    import ml_dtypes  # which is slow to load

    def erf(x: Array) -> Array:
        if xp is not numpy:
            return xp.erf(x)
        return numpy.fromiter(map(math.erf, x.flat), numpy.float64, x.size).reshape(x.shape)  # NumPy has none

    def normal_cdf(x: Array) -> Array:
        return 0.5 * (1 + erf(x / math.sqrt(2)))

    def sigmoid(x: Array) -> Array:
        return 1 / (1 + xp.exp(-x))

    def rounding(dtype: Any) -> Callable[[Array], Array]:
        return lambda x: xp.asarray(xp.asarray(x, dtype=dtype), dtype=xp.float64)

    def comparison(test: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
        return lambda x, y: xp.asarray(test(x, y), dtype=xp.float64)

    tests = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
    return {
        **{symbol: comparison(test) for symbol, test in {**tests, "!=": operator.ne}.items()},
        **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
        **{"neg": operator.neg, "min": xp.minimum, "max": xp.maximum, "sigmoid": sigmoid},
        **{
            name: getattr(xp, name)
            for name in ("tanh", "exp", "log", "sqrt", "abs", "exp2", "sin", "cos", "round", "floor")
        },
        **{"//": operator.floordiv, "%": operator.mod, "erf": erf, "normal_cdf": normal_cdf},
        "round_fp16": rounding(xp.float16),
        "round_bf16": rounding(ml_dtypes.bfloat16 if xp is numpy else xp.bfloat16),
        "rsqrt": lambda x: 1 / xp.sqrt(x),
        "softplus": lambda x: xp.clip(x, 0, None) + xp.log1p(xp.exp(-xp.abs(x))),
        "relu": lambda x: xp.clip(x, 0, None),
        "relu6": lambda x: xp.clip(x, 0, 6),
        "leaky_relu": lambda x, slope: xp.where(x > 0, x, x * slope),
        "gelu": lambda x: x * normal_cdf(x),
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
    """`leaves` has the terms, the locals so far, and the operands at their own places, by their names.

    Those have the output's axes, with `n` last. `arrays` has the operands that are read at computed indices.
    """

    def __init__(
        self,
        like: Array,
        program: Epilogue,
        leaves: Mapping[str, Estimate],
        sixteen_bit: bool = False,
        operand_types: Mapping[str, str] | None = None,
        arrays: Mapping[str, Array] | None = None,
    ) -> None:
        self._like, self._program, self._leaves, self._sixteen_bit = like, program, leaves, sixteen_bit
        self._types, self._arrays = operand_types or {}, arrays or {}
        self._xp, self.integers = namespace(like), Integers(program, self._types)
        self._functions = _functions(self._xp)

    def evaluate(self, node: Node) -> Estimate:
        xp = self._xp
        if node.op == "number":
            return Estimate(constant(self._like, float(node.text)), None)
        if not node.args or node.op in ("indexed", "block") or self.integers.compute(node):
            if not (self.integers.holds(node) or self.integers.compute(node)):
                return Estimate(self._gather(node), None) if node.op == "indexed" else self._leaves[node.text]
            return Estimate(wide(xp.asarray(self.exactly(node), dtype=xp.float32)), None)
        if rotation := rotation_of(node):
            return self._rotated(self.spread(self.evaluate(node.args[0])), *rotation)
        scaled = self._program.scale_of(node)
        function = self._functions["scaled" if scaled else node.op]
        args = [self.evaluate(arg) for arg in scaled or node.args]
        values = [arg.value for arg in args]
        value = function(*values)
        # Subnormal results have fewer bits. But a 0 stays exact, or `where` would take it to be either true or false.
        error = 8 * FP32 * xp.abs(value) + 4 * FP32 * _LEAST_NORMAL * wide(value != 0)
        for index, arg in enumerate(args):  # how far each argument's own error can move the result
            if arg.error is not None:
                ends = (
                    function(*values[:index], arg.value + step, *values[index + 1 :])
                    for step in (-arg.error, arg.error)
                )
                error = error + xp.nan_to_num(xp.fmax(*(xp.abs(end - value) for end in ends)))
        if node.op in ("gelu", "normal_cdf"):
            error = error + 4 * FP32 * (xp.abs(values[0]) if node.op == "gelu" else 1)
        elif node.op in ("sin", "cos"):  # the angle is reduced in turns, and a wide error may pass a peak
            error = error + FP32 * (8 + 4 * FP32 * xp.abs(values[0])) + (0 if args[0].error is None else args[0].error)
        elif node.op == "gelu_tanh" and node is self._program.tree and self._sixteen_bit:
            error = error + xp.abs(values[0]) / 4096
        elif node.op in ("gelu_tanh", "silu", "sigmoid"):
            # The exponent is rounded before it is raised, which shows where it is negative. A sigmoid that is below
            # fp32's normal numbers becomes 0.
            exponent = _gelu_exponent(values[0]) if node.op == "gelu_tanh" else values[0]
            flushed = _LEAST_NORMAL * 2 * (1 if node.op == "sigmoid" else xp.clip(xp.abs(values[0]), 0, 128))
            error = error + FP32 * xp.abs(value) * 6 * xp.clip(-exponent, 0, 128) + flushed
        return Estimate(value, error)

    def exactly(self, node: Node) -> Array:
        """An integer, or a comparison of two. float64 holds those up to 2^53."""
        if node.op == "number":
            return constant(self._like, 0) + float(node.text)
        if node.op == "indexed":
            return self._gather(node)
        return self._functions[node.op](*map(self.exactly, node.args)) if node.args else self._leaves[node.text].value

    def spread(self, x: Estimate) -> Estimate:
        """With a value and an error for every element."""
        zeros = self._xp.zeros_like(self._like)
        return Estimate(x.value + zeros, zeros if x.error is None else x.error + zeros)

    def locate(self, node: Node, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The places in a flattened array of this shape that `node` indexes, and which of them are in range."""
        xp, rank = self._xp, len(node.args)
        place = xp.arange(math.prod(shape[:-rank]), device=self._like.device).reshape(*shape[:-rank], 1, 1)
        inside = place >= 0
        for index, extent in zip(map(self.exactly, node.args), shape[-rank:], strict=True):
            place, inside = place * extent + index, inside & (index >= 0) & (index < extent)
        return xp.asarray(xp.where(inside, place, 0), dtype=xp.int64), inside

    def _gather(self, node: Node) -> Array:
        array = self._arrays[node.text]
        place, inside = self.locate(node, tuple(array.shape))
        is_float = self._types.get(node.text, "fp32") in ROUNDING.keys() - {"int8", "int32"}
        missing = math.nan if is_float and not self.integers.holds(node) else 0.0
        return self._xp.where(inside, array.reshape(-1)[place] if math.prod(array.shape) else wide(place), missing)

    def _rotated(self, x: Estimate, width: int, period: int) -> Estimate:
        xp = self._xp
        n = xp.arange(x.value.shape[-1], device=self._like.device)
        first, inside = n % period < width // 2, n % period < width
        partner = xp.where(inside, xp.where(first, n + width // 2, n - width // 2), n)
        value, error = (xp.where(inside, part[..., partner], 0.0) for part in x)
        return Estimate(xp.where(first, -value, value), error)
