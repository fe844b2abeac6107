"""The CUDA driver: starting it, its devices and contexts, and loading a cubin."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuda import bindings
from cuda.bindings import driver as cuda

from . import archs
from .errors import DeviceError
from .manifest import Kernel

CUDA = int(bindings.__version__.partition(".")[0])  # the major version whose NVRTC these bindings load
DRIVERS = {12: 525, 13: 580}  # the first that runs the code of each
_AFTER_FORK = (
    "CUDA cannot be used in a process that was forked after its parent had started CUDA."
    " Start workers with multiprocessing's 'spawn' method, or fork before the first use of the GPU."
)
_forked = False


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise failure(result[0], doing)
    return result[1] if len(result) > 1 else None


def failure(status: Any, doing: str) -> DeviceError:
    if _forked or status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        return DeviceError(_AFTER_FORK)
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return DeviceError("the NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    return DeviceError(f"the CUDA driver failed while {doing}: {status.name}.")


@functools.cache
def start() -> int:
    """Starts the driver, and returns the CUDA version that it supports as 1000 * major + 10 * minor."""
    try:
        version: int = check(cuda.cuDriverGetVersion(), "starting")
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"no NVIDIA driver was found (libcuda.so.1). Launching needs a GPU and driver {DRIVERS[CUDA]} or later,"
            " and a container needs `--gpus all`. Emitting and building need neither."
        ) from error
    if version < 1000 * CUDA:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and these kernels need"
            f" CUDA {CUDA}.0. Install driver {DRIVERS[CUDA]} or later" + ", or our extra 'cu12'" * (CUDA > 12) + "."
        )
    check(cuda.cuInit(0), "starting")
    os.register_at_fork(after_in_child=_note_fork)
    return version


def _note_fork() -> None:
    global _forked
    _forked = True


class Device(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    capability: tuple[int, int]
    sms: int
    bytes_per_us: float  # the peak bandwidth of its memory

    @property
    def arch(self) -> str:
        return archs.name_of(self.capability)

    @property
    def is_hopper(self) -> bool:
        return archs.runs_on(archs.HOPPER, self.capability)

    def places(self, sms: int, resident: int) -> int:
        """How many blocks to launch on `sms` SMs, if each SM holds `resident` of them.

        Under a limit each SM gets one, since the hardware might put a second on an SM outside the limit.
        """
        return sms * resident if sms == self.sms else sms

    def runs(self, kernel: Kernel) -> bool:
        """Schedules count on all of a kernel's resident blocks."""
        fits = archs.holds(self.arch, kernel.launch.shared_bytes, kernel.launch.resident or 1)
        return fits and archs.runs_on(kernel.arch, self.capability)

    def refusal(self, kernels: Sequence[Kernel]) -> DeviceError:
        """For kernels none of which it runs."""
        advice = f"Emit it for {self.arch} too." if self.capability >= archs.OLDEST else "Kernels need sm_80 or later."
        return DeviceError(
            f"kernel '{kernels[0].family}' is for {', '.join(dict.fromkeys(kernel.arch for kernel in kernels))}, and"
            f" device {self.index} ({self.name}) is {self.arch}. {advice}"
        )


@functools.cache
def device(index: int) -> Device:
    start()
    handle = check(cuda.cuDeviceGet(index), f"opening device {index}")

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(which, handle), "reading the device"))

    name = check(cuda.cuDeviceGetName(256, handle), "reading the device").split(b"\0")[0].decode()
    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") / 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8  # kHz; bits
    return Device(index, name, capability, attribute("MULTIPROCESSOR_COUNT"), bandwidth)


def current_device() -> int | None:
    """The device of this thread's context, if it has one."""
    if _forked:
        raise DeviceError(_AFTER_FORK)
    status, handle = cuda.cuCtxGetDevice()
    return None if status else int(handle)


@functools.cache
def _primary_context(index: int) -> Any:
    return check(cuda.cuDevicePrimaryCtxRetain(index), f"opening device {index}")


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Keeps the thread's context if it is on this device, and otherwise borrows the primary one."""
    start()
    if current_device() == index:
        yield
        return
    check(cuda.cuCtxPushCurrent(_primary_context(index)), f"entering device {index}")
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def wait(index: int, stream: int) -> None:
    with on_device(index):
        check(cuda.cuStreamSynchronize(stream), "waiting for the result")


def clear(index: int, address: int, size: int, stream: int) -> None:
    if size:
        with on_device(index):
            check(cuda.cuMemsetD8Async(address, 0, size, stream), "clearing a result")


class Function:
    """A kernel loaded for one device. It is never unloaded, because a CUDA graph may outlive its library."""

    def __init__(self, kernel: Kernel, cubin: bytes, target: Device) -> None:
        self.entry = entry = kernel.launch
        doing = f"loading kernel '{kernel.name}'"
        with on_device(target.index):
            library = check(cuda.cuLibraryLoadData(cubin, [], [], 0, [], [], 0), doing)
            # Unlike a module's function, this handle launches in whichever context its stream belongs to.
            handle = check(cuda.cuLibraryGetKernel(library, entry.symbol.encode()), doing)
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuKernelSetAttribute(limit, entry.shared_bytes, handle, target.index), doing)
            loaded = check(cuda.cuKernelGetFunction(handle), doing)
            self.handle = cuda.CUfunction(int(handle))
            self.max_clusters = target.sms
            if entry.cluster > 1:
                config = self.config(entry.cluster)
                self.max_clusters = check(cuda.cuOccupancyMaxActiveClusters(loaded, config), doing)

    def config(self, blocks: int) -> Any:
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.entry.block, 1, 1
        config.sharedMemBytes = self.entry.shared_bytes
        return config
