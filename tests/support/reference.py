"""Each operation's float64 reference for its main output, under one name."""

from codegen.checks.estimate import Estimate, worst
from codegen.ops.attention.reference import Attention
from codegen.ops.conv2d import reference as convolutions
from codegen.ops.gemm import reference as products
from codegen.ops.grouped_gemm import reference as groups
from runtime.formats import Format
from runtime.product.spec import Types

__all__ = ["Attention", "conv2d", "gemm", "grouped", "worst"]


def _types(formula, dtype, form):
    return Types(form or Format.of("bf16", "bf16"), dtype, formula.text, ())


def gemm(a, b, formula, operands, dtype, form=None):
    return products.gemm(a, b, _types(formula, dtype, form), operands).expected()


def conv2d(x, w, axes, count, formula, operands, dtype, form=None):
    flat = convolutions.conv2d(x, w, axes, count, _types(formula, dtype, form), operands).expected()
    return Estimate(*(y.reshape(len(x), *(axis.out for axis in axes), y.shape[-1]) for y in flat))


def grouped(x, weights, owners, shape, formula, operands, dtype, form):
    return groups.grouped(x, weights, owners, shape, _types(formula, dtype, form), operands).expected()
