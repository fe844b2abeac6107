"""The kernels inside torch: as custom ops, a model's layers, a loss, and an attention function of transformers."""

from .attention import register_attention
from .layers import swap
from .loss import linear_cross_entropy
from .ops import Wrapped, wrap

__all__ = ["Wrapped", "linear_cross_entropy", "register_attention", "swap", "wrap"]
