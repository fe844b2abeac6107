"""The kernels inside torch: custom ops, a model's layers, a loss, and the attention and experts of transformers."""

from .attention import register_attention
from .checkpoints import load_checkpoint
from .experts import register_experts
from .loss import linear_cross_entropy
from .ops import Wrapped, wrap
from .swapping import swap

__all__ = [
    "Wrapped",
    "linear_cross_entropy",
    "load_checkpoint",
    "register_attention",
    "register_experts",
    "swap",
    "wrap",
]
