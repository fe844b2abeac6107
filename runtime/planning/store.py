"""Takes a kernel from a bundle or a JIT, through its cubin, to a function loaded on a device."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ..compile import bundle_writer, cache
from ..core import driver
from ..core.errors import BundleError, NoKernelError
from ..core.manifest import Kernel
from ..core.program import Binary, Program
from ..ops import OPERATIONS
from .plan import Request


class Catalog(Protocol):
    """A bundle, or the resolver that makes a library a JIT."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """Those that exist so far."""

    def offer(self, request: Request) -> Sequence[Kernel]:
        """Kernels of the request's operation. The caller filters and ranks them; only its choice is compiled."""

    def built(self, kernel: Kernel) -> Binary | None: ...

    def program(self, kernel: Kernel) -> Program: ...


class KernelStore:
    def __init__(self, catalog: Catalog, may_compile: bool, cache_dir: Path | None) -> None:
        self._catalog, self._may_compile, self._cache_dir = catalog, may_compile, cache_dir
        self._binaries: dict[Kernel, Binary] = {}
        self._functions: dict[tuple[Kernel, int], driver.Function] = {}
        self._locks: dict[Kernel, threading.RLock] = {}
        self._named: dict[str, list[Kernel]] = {}
        operations = [kernel for kernel in catalog.kernels if kernel.op in OPERATIONS]
        for kernel in operations:
            for name in {kernel.name, kernel.family}:
                self._named.setdefault(name, []).append(kernel)
        self.names = tuple(self._named)
        self.families = tuple(dict.fromkeys(kernel.family for kernel in operations))

    def named(self, name: str) -> Sequence[Kernel]:
        return self._named.get(name, ())

    def offer(self, request: Request, target: driver.Device, name: str | None) -> Sequence[Kernel]:
        kernels = self.named(name) if name and request.op in OPERATIONS else self._catalog.offer(request)
        # Among equals, the first is chosen.
        runnable = sorted(filter(target.runs, kernels), key=lambda kernel: kernel.arch != target.arch)
        if kernels and not runnable:
            raise target.refusal(kernels)
        if not kernels and request.op not in OPERATIONS:
            raise NoKernelError(f"the bundle lacks its {request.op} kernel. Run `codegen emit` again.")
        return runnable

    def binary(self, kernel: Kernel) -> Binary:
        with self._locks.setdefault(kernel, threading.RLock()):
            if kernel not in self._binaries:
                self._binaries[kernel] = self._catalog.built(kernel) or self._compile(kernel)
            return self._binaries[kernel]

    def function(self, kernel: Kernel, target: driver.Device) -> driver.Function:
        key = kernel, target.index
        with self._locks.setdefault(kernel, threading.RLock()):
            if key not in self._functions:
                self._functions[key] = driver.Function(kernel, self.binary(kernel).cubin, target)
            return self._functions[key]

    def max_clusters(self, kernel: Kernel, target: driver.Device, may_load: bool) -> int | None:
        return (
            self.function(kernel, target).max_clusters
            if may_load or (kernel, target.index) in self._functions
            else None
        )

    def preload(self) -> None:
        driver.start()
        target = driver.device(driver.current_device() or 0)
        for kernel in self._catalog.kernels:
            if target.runs(kernel):
                self.function(kernel, target)

    def save(self, path: Path) -> None:
        kernels = sorted({*self._catalog.kernels, *self._binaries}, key=lambda kernel: kernel.name)
        programs = [(kernel, self._catalog.program(kernel)) for kernel in kernels]
        binaries = {kernel.name: self.binary(kernel) for kernel in kernels}
        bundle_writer.write(path, bundle_writer.contents(programs, binaries))

    def _compile(self, kernel: Kernel) -> Binary:
        if not self._may_compile:
            raise BundleError(
                f"kernel '{kernel.name}' has no cubin that is whole and matches its source, and compile=False."
                " Run `codegen build` on the bundle."
            )
        return cache.compile_cached(self._catalog.program(kernel), self._cache_dir)
