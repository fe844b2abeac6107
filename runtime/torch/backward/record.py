"""What a product's forward call leaves for its backward pass."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from ...epilogue import Epilogue
from ...epilogue.derivative import Derivative


class Shape(NamedTuple):
    """What is known of a tensor that may not have been saved."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class Record(NamedTuple):
    options: Any
    sms: int | None
    program: Epilogue  # as the caller wrote it
    derivative: Derivative
    wanted: frozenset[str]  # the inputs that need gradients. These and the next two go by `by_key`.
    shapes: dict[str, Shape]
    inputs: dict[str, Any]  # those that were saved
    results: dict[str, tuple[str, Any]]  # outputs and their gradients by the steps' names, each with its output's name


class Backward(Protocol):
    """An operation's module."""

    def inputs_read(self, wanted: Collection[str]) -> Collection[str]:
        """Those of the operation's own arrays that must be saved for these gradients."""

    def gradients(self, kernels: Any, record: Record) -> dict[str, Any]:
        """As `Training` gives them."""
