"""Takes a kernel from a bundle or a JIT, through its cubin, to a launcher on a device."""

import abc
import threading
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..compile import bundle_writer, cache
from ..core import driver
from ..core.driver import Device
from ..core.errors import BundleError, NoKernelError
from ..core.launch import Launcher
from ..core.manifest import Kernel
from ..core.program import Binary, Program


class Catalog(Protocol):
    """A bundle, or a `Generator`."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """Those that exist so far."""

    def built(self, kernel: Kernel) -> Binary | None: ...

    def program(self, kernel: Kernel) -> Program: ...


class Generator(abc.ABC):
    """A catalog that designs kernels as they are asked for, which makes a library a JIT."""

    @abc.abstractmethod
    def offer(self, request: Any, device: Device, sms: int) -> Sequence[Kernel]:
        """Kernels for an operation's `Request`. Only the one that is chosen is compiled."""

    @abc.abstractmethod
    def shortlist(
        self, request: Any, kernels: Sequence[Kernel], problem: Any, device: Device, sms: int
    ) -> Sequence[Kernel]:
        """Those of the offered kernels that are worth a compile for problems like this one."""

    @abc.abstractmethod
    def helper(self, op: str, device: Device) -> Kernel: ...

    @abc.abstractmethod
    def compile_together(self, programs: Sequence[Program], cache_dir: Path | None) -> Sequence[Binary | None]:
        """On every core. None stands for one that failed."""


class KernelStore:
    def __init__(self, catalog: Catalog, may_compile: bool, cache_dir: Path | None, invariant: bool = False) -> None:
        self.invariant = invariant  # a row's bits must not depend on the rest of its batch
        self._catalog, self._may_compile, self._cache_dir = catalog, may_compile, cache_dir
        self._generator = catalog if isinstance(catalog, Generator) else None
        self._binaries: dict[Kernel, Binary] = {}
        self._launchers: dict[tuple[Kernel, int], Launcher] = {}
        self._locks: dict[Kernel, threading.RLock] = {}
        self._named: dict[str, list[Kernel]] = {}
        configured = [kernel for kernel in catalog.kernels if not kernel.is_helper]
        for kernel in configured:
            for name in {kernel.name, kernel.family}:
                self._named.setdefault(name, []).append(kernel)
        self.names = tuple(self._named)
        self.families = tuple(dict.fromkeys(kernel.family for kernel in configured))
        self.selectors: dict[Hashable, Any] = {}  # kept here so that all of the library's plans share them

    @property
    def is_jit(self) -> bool:
        return self._generator is not None

    def named(self, name: str) -> Sequence[Kernel]:
        return self._named.get(name, ())

    def offer(self, request: Any, device: Device, sms: int, name: str | None) -> Sequence[Kernel]:
        """The kernels of a `Request`'s operation that the device can run."""
        if name:
            return runnable(self.named(name), device)
        return runnable(
            self._generator.offer(request, device, sms) if self._generator else self._of(request.op), device
        )

    def shortlist(
        self, request: Any, kernels: Sequence[Kernel], problem: Any, device: Device, sms: int
    ) -> Sequence[Kernel]:
        return self._generator.shortlist(request, kernels, problem, device, sms) if self._generator else kernels

    def helper(self, op: str, device: Device) -> Kernel:
        if not (kernels := [self._generator.helper(op, device)] if self._generator else self._of(op)):
            raise NoKernelError(f"the bundle lacks its {op} kernel. Run `codegen emit` again.")
        return runnable(kernels, device)[0]

    def binary(self, kernel: Kernel) -> Binary:
        with self._locks.setdefault(kernel, threading.RLock()):
            if kernel not in self._binaries:
                self._binaries[kernel] = self._catalog.built(kernel) or self._compile(kernel)
            return self._binaries[kernel]

    def has_binary(self, kernel: Kernel, on_disk: bool = True) -> bool:
        """Whether a JIT could have it with no compile."""
        return kernel in self._binaries or (
            on_disk and bool(cache.lookup(self._catalog.program(kernel), self._cache_dir))
        )

    def load_all(self, wanted: Collection[tuple[Kernel, Device]]) -> None:
        """With the helpers that they may launch."""
        devices = {device for _, device in wanted}
        wanted = {*wanted, *((x, y) for x in self._catalog.kernels for y in devices if x.is_helper and y.runs(x))}
        self.compile_all({kernel for kernel, _ in wanted})
        for kernel, device in wanted:
            self.launcher(kernel, device)

    def compile_all(self, kernels: Collection[Kernel]) -> None:
        """A JIT compiles them on every core. One that fails raises when it is used."""
        if self._generator:
            missing = [*{*kernels} - self._binaries.keys()]
            binaries = self._generator.compile_together([*map(self._catalog.program, missing)], self._cache_dir)
            self._binaries |= {kernel: x for kernel, x in zip(missing, binaries, strict=True) if x}

    def launcher(self, kernel: Kernel, device: Device) -> Launcher:
        key = kernel, device.index
        with self._locks.setdefault(kernel, threading.RLock()):
            if key not in self._launchers:
                cubin = self._for_driver(kernel).cubin
                with driver.on_device(device.index):
                    self._launchers[key] = Launcher(kernel, driver.Function(kernel, cubin, device))
            return self._launchers[key]

    def max_clusters(self, kernel: Kernel, device: Device, may_load: bool) -> int | None:
        if may_load or (kernel, device.index) in self._launchers:
            return self.launcher(kernel, device).function.max_clusters
        return None

    def preload(self) -> None:
        driver.start()
        device = driver.device(driver.current_device() or 0)
        for kernel in self._catalog.kernels:
            if device.runs(kernel):
                self.launcher(kernel, device)

    def save(self, path: Path) -> None:
        kernels = sorted({*self._catalog.kernels, *self._binaries}, key=lambda kernel: kernel.name)
        programs = [(kernel, self._catalog.program(kernel)) for kernel in kernels]
        binaries = {kernel.name: self.binary(kernel) for kernel in kernels}
        bundle_writer.write(path, bundle_writer.contents(programs, binaries))

    def _for_driver(self, kernel: Kernel) -> Binary:
        if (built := self.binary(kernel)).cuda <= (supported := driver.start() // 1000):
            return built
        if self._may_compile:
            return self._compile(kernel)
        raise BundleError(
            f"kernel '{kernel.name}' was built with CUDA {built.cuda}, and the driver supports CUDA {supported}. Build"
            " the bundle again where our extra 'cu12' is installed."
        )

    def _compile(self, kernel: Kernel) -> Binary:
        if not self._may_compile:
            raise BundleError(
                f"kernel '{kernel.name}' has no cubin that is whole and matches its source, and compile=False."
                " Run `codegen build` on the bundle."
            )
        return cache.compile_cached(self._catalog.program(kernel), self._cache_dir)

    def _of(self, op: str) -> list[Kernel]:
        return [kernel for kernel in self._catalog.kernels if kernel.op == op]


def runnable(kernels: Sequence[Kernel], device: Device) -> list[Kernel]:
    """Those that the device can run, with its own architecture's first, since the first among equals is chosen."""
    found = sorted(filter(device.runs, kernels), key=lambda kernel: kernel.arch != device.arch)
    if kernels and not found:
        raise device.refusal(kernels)
    return found
