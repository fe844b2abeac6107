"""The backward pass of each operation that has one, as calls of our other operations."""

import functools
from collections.abc import Callable

from ..training import Training
from . import gemm
from .attention import AttentionTraining
from .product import ProductTraining

BACKWARD: dict[str, Callable[..., Training]] = {
    "gemm": functools.partial(ProductTraining, gemm),
    "attention": AttentionTraining,
}
