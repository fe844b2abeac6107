"""A driver that records launches, and arrays with no memory. They test the host's logic, never a kernel's result."""

import ctypes
import itertools
import types
import zlib

from cuda.bindings import driver as cuda

from runtime import frameworks
from runtime.compile import cache
from runtime.core import driver
from runtime.core.program import Binary
from runtime.frameworks.base import Framework, reading
from runtime.planning.views import dense_strides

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
        return reading(value.address, value.shape, tuple(value.strides), value.dtype, value.device)

    def empty(self, like, device, shape, strides, dtype, stream):
        array = Array(*shape, dtype=dtype, strides=strides)
        return array, array.address

    def scratch(self, device, size, stream):
        return None, next(_addresses)


frameworks.register(Array, _Adapter())


class FakeGpu:
    """`launches` holds each launch's arguments by name. A tensor map reads as its first four words."""

    def __init__(self, monkeypatch, capability=(9, 0), sms=132, hidden=False):
        """With `hidden`, a tensor map has its address in a second place too, which only the driver knows."""
        self.launches, self.compiled, self.loaded, self.cleared = [], [], [], []
        self.graphs = {}  # by the stream that is being captured: whether each node may start early
        self._kernels = []
        ok, gpu = cuda.CUresult.CUDA_SUCCESS, self

        class Function(driver.Function):
            def __init__(self, kernel, cubin, target):
                self.entry, self.handle = kernel.launch, len(gpu._kernels)
                self.max_clusters = sms // kernel.launch.cluster
                gpu._kernels.append(kernel)
                gpu.loaded.append(cubin)

        def encode(kind, rank, address, *rest):
            """All else that it is given becomes a hash, in the third word."""
            described = [[*map(int, x)] if isinstance(x, list | tuple) else int(x) for x in (kind, rank, *rest)]
            words = (ctypes.c_uint64 * 16)(address, 1 << 21, zlib.crc32(repr(described).encode()), hidden * address)
            return ok, types.SimpleNamespace(getPtr=lambda: ctypes.addressof(words))

        def replace(tensor_map, address):
            words = (ctypes.c_uint64 * 4).from_address(tensor_map.getPtr())
            words[0], words[1], words[3] = address, 1 << 21, hidden * address
            return (ok,)

        def launch(config, handle, parameters, extra):
            kernel = self._kernels[handle]
            record = {"kernel": kernel.name, "blocks": config.gridDimX * config.gridDimY, "stream": int(config.hStream)}
            pointers = (ctypes.c_void_p * len(kernel.launch.parameters)).from_address(parameters)
            for parameter, pointer in zip(kernel.launch.parameters, pointers, strict=True):
                if parameter.type == "tensor_map":
                    record[parameter.name] = tuple((ctypes.c_uint64 * 4).from_address(pointer))
                else:
                    record[parameter.name] = _CELLS.get(parameter.type, ctypes.c_uint64).from_address(pointer).value
            self.launches.append(record)
            self.early = bool(config.numAttrs)
            self.graphs.get(record["stream"], []).append(self.early)
            return (ok,)

        def capturing(stream):
            return cuda.CUstreamCaptureStatus(int(stream in self.graphs))

        def capture_info(stream):
            nodes = self.graphs[stream]
            return ok, capturing(stream), id(nodes), None, [len(nodes)] * bool(nodes), [], len(nodes[-1:])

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
        monkeypatch.setattr(cuda, "cuStreamIsCapturing", lambda stream: (ok, capturing(stream)))
        monkeypatch.setattr(cuda, "cuStreamGetCaptureInfo", capture_info)
        monkeypatch.setattr(cuda, "cuMemsetD8Async", lambda *arguments: self.cleared.append(arguments[:3]) or (ok,))

    def reset(self):
        """Forgets the launches, and gives the next results and scratch the same addresses as after the last reset."""
        global _addresses
        self.launches.clear()
        _addresses = itertools.count(1 << 50, 1 << 40)
