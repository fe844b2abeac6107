"""What a kernel should give, in float64, and how far rounding may take it from that.

The arrays may be NumPy's or torch's.
"""

from .attention import Attention
from .conv2d import conv2d
from .estimate import Estimate, Mismatch, worst
from .gemm import gemm
from .grouped import grouped

__all__ = ["Attention", "Estimate", "Mismatch", "conv2d", "gemm", "grouped", "worst"]
