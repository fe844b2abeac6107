"""The backward pass of each operation that has one, as calls of our other operations."""

import functools
from collections.abc import Callable

from ..training import Training
from . import conv2d, conv_transpose2d, experts, gemm, moe
from .attention import AttentionTraining
from .product import ProductTraining

BACKWARD: dict[str, Callable[..., Training]] = {
    "gemm": functools.partial(ProductTraining, gemm),
    "conv2d": functools.partial(ProductTraining, conv2d),
    "conv_transpose2d": functools.partial(ProductTraining, conv_transpose2d),
    "conv3d": functools.partial(ProductTraining, conv2d),
    "conv_transpose3d": functools.partial(ProductTraining, conv_transpose2d),
    "grouped_gemm": functools.partial(ProductTraining, experts),
    "moe_gemm": functools.partial(ProductTraining, experts),
    "attention": AttentionTraining,
}
COMPOSED = {"moe": moe.composed}  # these become calls of the others
