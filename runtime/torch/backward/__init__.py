"""The backward pass of each operation that has one, as calls of our other operations."""

from . import gemm
from .record import Backward

BACKWARD: dict[str, Backward] = {"gemm": gemm}
