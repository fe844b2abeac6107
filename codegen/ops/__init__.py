"""The operations. Each is a module with the members of `Operation`, and a namesake in `runtime.ops`."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel

from ..config.fields import KernelConfig, Section
from ..render import Design
from . import attention, conv2d, gemm, grouped_gemm, helper_kernels, moe_gemm
from .calls import Call


class Operation(Protocol):
    @property
    def Config(self) -> type[KernelConfig]:  # noqa: N802
        """Its keys in the config."""

    @property
    def Shapes(self) -> type[Section]:  # noqa: N802
        """The sizes of a problem, in the config and on the command line."""

    @property
    def design(self) -> Callable[[Any, str], Design]:
        """Applies the rules to a Config in a named family, or raises RuleError."""

    @property
    def fault(self) -> Callable[[dict[str, Any], dict[str, int]], str]:
        """Why a kernel with this spec cannot run a problem of these sizes, or nothing."""

    @property
    def advice(self) -> Callable[[Any, str], str]:
        """The nearest value of a key that makes a refused Config legal."""

    @property
    def candidates(self) -> Callable[[Any, str], Iterable[Design]]:
        """What the JIT offers for a request, on an architecture."""

    @property
    def tunings(self) -> Callable[[Any], Iterable[dict[str, Any]]]:
        """Values of a Config's keys that the tuner may try. The rules have not seen them."""

    @property
    def call(self) -> Callable[[dict[str, Any], dict[str, int]], Call]:
        """The arguments with which a kernel with this spec runs a problem of these sizes."""

    @property
    def verify(self) -> Callable[..., Iterable[Any]]:
        """Takes a library, one of its kernels, shapes and a device, and yields a Check for each shape."""

    @property
    def explain(self) -> Callable[[Design, dict[str, int] | None, Device], dict[str, Any]]:
        """A kernel's budgets and, given a shape, its schedule, as plain data."""

    @property
    def describe(self) -> Callable[[dict[str, Any]], Iterable[str]]:
        """That data, with the kernel's name and spec, as lines of text."""

    @property
    def helpers(self) -> Callable[[str], Iterable[Design]]:
        """The other kernels that it launches, for an architecture."""


OPERATIONS: dict[str, Operation] = {
    "gemm": gemm,
    "attention": attention,
    "conv2d": conv2d,
    "grouped_gemm": grouped_gemm,
    "moe_gemm": moe_gemm,
}
ALIASES = {"fmha": "attention", "conv": "conv2d"}


def helpers_of(kernel: Kernel) -> list[Design]:
    """The other kernels that calls of this one may launch."""
    quantized = (helper_kernels.quantize, helper_kernels.reorder) if kernel.spec.get("group_size") else ()
    return [*OPERATIONS[kernel.op].helpers(kernel.arch), *(make(kernel.arch) for make in quantized)]
