"""A driver that records launches, and arrays with no memory. They test the host's logic, never a kernel's result."""

import ctypes
import itertools
import types

from cuda.bindings import driver as cuda

from runtime import frameworks
from runtime.compile import cache
from runtime.core import driver
from runtime.core.program import Binary
from runtime.frameworks.base import Framework
from runtime.planning.views import ALIGNMENT, Layout, dense_strides

_addresses = itertools.count(1 << 44, 1 << 40)
_CELLS = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float}


class Array:
    def __init__(self, *shape, dtype="bf16", strides=None, address=None, device=0):
        self.address = next(_addresses) if address is None else address
        self.shape, self.dtype, self.device = shape, dtype, device
        self.strides = strides or dense_strides(shape)

    @property
    def T(self):  # noqa: N802
        return Array(*self.shape[::-1], dtype=self.dtype, strides=self.strides[::-1], address=self.address)


class _Adapter(Framework):
    def read(self, value, name, stream):
        return value.address, Layout(value.shape, value.strides, value.dtype, value.device, value.address % ALIGNMENT)

    def layout(self, signature):
        return signature

    def current_stream(self, array):
        return 0

    def empty(self, like, out, stream):
        array = Array(*out.shape, dtype=out.dtype, strides=out.strides)
        return array, array.address

    def scratch(self, device, size, stream):
        return None, next(_addresses)


frameworks.register(Array, _Adapter())


class FakeGpu:
    """`launches` holds each launch's arguments by name. A tensor map reads as its (address, flags)."""

    def __init__(self, monkeypatch, capability=(9, 0), sms=132):
        self.launches, self.compiled, self.loaded = [], [], []
        self._kernels = []
        ok, gpu = cuda.CUresult.CUDA_SUCCESS, self

        class Function(driver.Function):
            def __init__(self, kernel, cubin, target):
                self.entry, self.handle = kernel.launch, len(gpu._kernels)
                self.max_clusters = sms // kernel.launch.cluster
                gpu._kernels.append(kernel)
                gpu.loaded.append(cubin)

        def encode(kind, rank, address, *_):
            words = (ctypes.c_uint64 * 16)(address, 1 << 21)
            return ok, types.SimpleNamespace(getPtr=lambda: words)

        def replace(tensor_map, address):
            (ctypes.c_uint64 * 2).from_address(tensor_map.getPtr())[:] = [address, 1 << 21]
            return (ok,)

        def launch(config, handle, parameters, extra):
            kernel = self._kernels[handle]
            record = {"kernel": kernel.name, "blocks": config.gridDimX * config.gridDimY, "stream": int(config.hStream)}
            pointers = (ctypes.c_void_p * len(kernel.launch.parameters)).from_address(parameters)
            for parameter, pointer in zip(kernel.launch.parameters, pointers, strict=True):
                if parameter.type == "tensor_map":
                    record[parameter.name] = tuple((ctypes.c_uint64 * 2).from_address(pointer))
                else:
                    record[parameter.name] = _CELLS.get(parameter.type, ctypes.c_uint64).from_address(pointer).value
            self.launches.append(record)
            return (ok,)

        def compile_cached(program, folder=None):
            self.compiled.append(program.name)
            return Binary(b"cubin of " + program.source, 0, 0, False)

        monkeypatch.setattr(driver, "start", lambda: 13000)
        monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, "Fake", capability, sms, 3.35e6))
        monkeypatch.setattr(driver, "current_device", lambda: 0)
        monkeypatch.setattr(driver, "Function", Function)
        monkeypatch.setattr(cache, "compile_cached", compile_cached)
        monkeypatch.setattr(cuda, "cuTensorMapEncodeTiled", encode)
        monkeypatch.setattr(cuda, "cuTensorMapEncodeIm2col", encode)
        monkeypatch.setattr(cuda, "cuTensorMapReplaceAddress", replace)
        monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch)
