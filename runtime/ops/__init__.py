"""The operations. Each is a module with the members of `Operation`; helper kernels are not listed."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from ..planning.plan import Report
from ..planning.views import View
from . import attention, conv2d, gemm, grouped_gemm, moe, moe_gemm


class Operation(Protocol):
    @property
    def ARRAYS(self) -> tuple[str, ...]:  # noqa: N802
        """The names of its positional arrays."""

    @property
    def OUTPUTS(self) -> tuple[str, ...]:  # noqa: N802
        """The names of all that it can return. There are one or two."""

    @property
    def DTYPES(self) -> Collection[str]:  # noqa: N802
        """Those that any of its arrays may have."""

    @property
    def REPACK_ADVICE(self) -> str:  # noqa: N802
        """How a caller avoids a hidden copy."""

    @property
    def plan(self) -> Callable[..., tuple[Report, Sequence[View]]]:
        """Takes a planner, the operands' names and the options. Also returns the inputs that `out` may be."""


OPERATIONS: dict[str, Operation] = {
    "gemm": gemm,
    "attention": attention,
    "conv2d": conv2d,
    "grouped_gemm": grouped_gemm,
    "moe_gemm": moe_gemm,
    "moe": moe,
}
