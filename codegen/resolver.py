"""The JIT: a catalog of kernels that designs them as they are asked for."""

from collections.abc import Sequence

from cutlass_codegen.runtime import DeviceError, NoKernelError
from cutlass_codegen.runtime.core import archs
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.core.program import Program
from cutlass_codegen.runtime.planning.plan import Request

from .ops import OPERATIONS, helper_kernels, helpers_of
from .render import Design, render


class Resolver:
    def __init__(self, arch: str | None = None, only: Design | None = None) -> None:
        """Without an `arch`, each call gets its own device's. `only` takes the place of the usual candidates."""
        self._arch, self._only = arch, only
        self._designs: dict[str, Design] = {}
        self._helpers: dict[str, Kernel] = {}

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The helpers of the operations used so far. A saved bundle holds them all, in case it needs one later."""
        return list(self._helpers.values())

    def offer(self, request: Request) -> Sequence[Kernel]:
        if archs.capability_of(arch := self._arch or request.arch) < archs.OLDEST:
            raise DeviceError(f"this GPU is {arch}, and kernels need sm_80 or later.")
        if request.op not in OPERATIONS:
            return [self._keep(helper_kernels.ALL[request.op](arch))]
        designs = [self._only] if self._only else OPERATIONS[request.op].candidates(request, arch)
        kernels = [self._keep(design) for design in designs]
        if not kernels:
            raise NoKernelError("no tile has the registers for this expression. Use fewer array operands.")
        self._helpers |= {design.kernel.name: self._keep(design) for design in helpers_of(kernels[0])}
        return kernels

    def built(self, kernel: Kernel) -> None:
        return None

    def program(self, kernel: Kernel) -> Program:
        return render(self._designs[kernel.name])

    def kernel(self, name: str) -> Kernel:
        """One that has been offered."""
        return self._designs[name].kernel

    def _keep(self, design: Design) -> Kernel:
        return self._designs.setdefault(design.kernel.name, design).kernel
