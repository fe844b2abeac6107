"""The kernels inside torch: as custom ops, as a model's layers, and as an attention function of transformers."""

from .attention import register_attention
from .layers import swap
from .ops import Wrapped, wrap

__all__ = ["Wrapped", "register_attention", "swap", "wrap"]
