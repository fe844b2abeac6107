"""The JIT: a catalog of kernels that designs them as they are asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutlass_codegen.runtime.core import archs
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.errors import DeviceError, NoKernelError
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.core.program import Binary, Program
from cutlass_codegen.runtime.planning.select import Request
from cutlass_codegen.runtime.planning.store import Generator

from .helpers import helper
from .ops import OPERATIONS, helpers_of
from .render import Design, render


class Resolver(Generator):
    def __init__(self, arch: str | None = None, only: Design | None = None) -> None:
        """Without an `arch`, each call gets its own device's. `only` takes the place of the usual candidates."""
        self._arch, self._only = arch, only
        self._designs: dict[str, Design] = {}
        self._helpers: dict[str, Kernel] = {}

    def __reduce__(self) -> tuple[type, tuple[str | None, Design | None]]:
        return Resolver, (self._arch, self._only)

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The helpers of the operations used so far. A saved bundle holds them all, in case it needs one later."""
        return list(self._helpers.values())

    def offer(self, request: Request, device: Device, sms: int) -> Sequence[Kernel]:
        designs = (
            [self._only] if self._only else OPERATIONS[request.op].candidates(request, self._arch_for(device), sms)
        )
        kernels = [self._keep(design) for design in designs]
        if not kernels:
            raise NoKernelError("no tile has the registers for this expression. Use fewer array operands.")
        self._helpers |= {design.kernel.name: self._keep(design) for design in helpers_of(kernels[0])}
        return kernels

    def shortlist(
        self, request: Request, kernels: Sequence[Kernel], problem: Any, device: Device, sms: int
    ) -> Sequence[Kernel]:
        narrow = OPERATIONS[request.op].shortlist
        return narrow(request, kernels, problem, device, sms) if narrow else kernels

    def helper(self, op: str, device: Device) -> Kernel:
        return self._keep(helper(op, self._arch_for(device)))

    def compile_together(self, programs: Sequence[Program], cache_dir: Path | None) -> Sequence[Binary | None]:
        from .build import compile_apart

        return compile_apart(programs, cache_dir)

    def built(self, kernel: Kernel) -> None:
        return None

    def program(self, kernel: Kernel) -> Program:
        return render(self._designs[kernel.name])

    def kernel(self, name: str) -> Kernel:
        """One that has been offered."""
        return self._designs[name].kernel

    def _arch_for(self, device: Device) -> str:
        if archs.capability_of(arch := self._arch or device.arch) < archs.OLDEST:
            raise DeviceError(f"this GPU is {arch}, and kernels need sm_80 or later.")
        return arch

    def _keep(self, design: Design) -> Kernel:
        """A name says everything about a JIT's kernel, its operation included, so equal names are equal kernels."""
        return self._designs.setdefault(design.kernel.name, design).kernel
