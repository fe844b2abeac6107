"""Each operation's float64 reference, under one name."""

from codegen.checks.estimate import worst
from codegen.ops.attention.reference import Attention
from codegen.ops.conv2d.reference import conv2d
from codegen.ops.grouped_gemm.reference import grouped
from codegen.product.reference import gemm

__all__ = ["Attention", "conv2d", "gemm", "grouped", "worst"]
