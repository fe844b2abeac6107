"""Launches loaded kernels.

A kernel's arguments are packed once for each shape, into bytes that hold no address. A launch copies those bytes to
the thread's own argument block, and patches in the call's addresses and scalars, which are numbered as its slots.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from . import capture, driver, tensormap
from .manifest import Kernel

# As `struct` packs each type. Every argument starts on a word.
_FORMATS = {"tensor_map": f"{tensormap.BYTES}s", "pointer": "Q", "int64": "q", "int32": "i4x", "float32": "f4x"}
_WORD, _FLOAT, _TENSOR_MAP = range(3)  # the ways in which an argument is patched

Patch = tuple[int, int, int, int]  # the two numbers of `Launcher.places`, a slot, and the bytes to add to it
Step = tuple["Launcher", int, bytes, Sequence[Patch]]  # a kernel, its count of blocks, and its packed arguments


class Launcher:
    """A loaded kernel, and the layout of its arguments. The thread that makes one must be on the kernel's device."""

    def __init__(self, kernel: Kernel, function: driver.Function) -> None:
        self.kernel, self.function = kernel, function
        parameters = kernel.launch.parameters
        shared = functools.cache(tensormap.Encoder)
        self.encoders = {x.name: shared(*tensormap.Encoder.key(x)) for x in parameters if x.type == "tensor_map"}
        by_driver = bool(self.encoders) and not tensormap.starts_with_its_address()

        layout, self.offsets = "", list[int]()
        self.places: dict[str, tuple[int, int]] = {}  # how to patch each parameter, and its index for that way
        for parameter in parameters:
            if parameter.type == "tensor_map":  # the driver re-addresses only an aligned one
                layout += f"{-struct.calcsize(layout) % tensormap.BYTES}x"
            self.offsets.append(offset := struct.calcsize(layout))
            layout += _FORMATS[parameter.type]
            if parameter.type == "tensor_map" and by_driver:
                self.places[parameter.name] = _TENSOR_MAP, offset
            else:
                self.places[parameter.name] = (
                    (_FLOAT, offset // 4) if parameter.type == "float32" else (_WORD, offset // 8)
                )
        self.pack, self.size = struct.Struct(layout).pack, struct.calcsize(layout)
        self.thread = _PerThread(self)


def launch(steps: Sequence[Step], slots: Sequence[Any], stream: int) -> None:
    """This runs on every call. The driver copies the arguments during a launch, so a block is free again on return."""
    captured = capture.is_active(stream)
    early = not captured or len(steps) > 1 or capture.ends_with_ours(stream)
    for step in steps:
        launcher, blocks, packed, patches = step
        block = launcher.thread.block
        if block.step is not step:
            block.memory[:], block.config.gridDimX, block.step = packed, blocks, step
        if block.stream != stream:
            block.config.hStream, block.stream = cuda.CUstream(stream), stream
        if block.early != early:
            block.config.numAttrs, block.early = early and launcher.kernel.launches_early, early
        ways = block.ways
        for way, index, slot, offset in patches:
            ways[way][index] = slots[slot] + offset
        (status,) = cuda.cuLaunchKernelEx(block.config, block.handle, block.pointers, 0)
        if status:
            raise driver.failure(status, f"launching kernel '{launcher.kernel.name}'")
    if captured and steps:
        capture.note_launch(stream)


class _ArgumentBlock:
    """One thread's memory for one kernel's arguments and launch configuration."""

    def __init__(self, launcher: Launcher) -> None:
        buffer = ctypes.create_string_buffer(launcher.size + tensormap.BYTES)
        skipped = -ctypes.addressof(buffer) % tensormap.BYTES
        start = ctypes.addressof(buffer) + skipped
        self.memory = memoryview(buffer).cast("B")[skipped : skipped + launcher.size]
        self.ways: tuple[Any, ...] = self.memory.cast("Q"), self.memory.cast("f"), _TensorMaps(start)
        self._pointers = (ctypes.c_void_p * len(launcher.offsets))(*(start + offset for offset in launcher.offsets))
        self.pointers = ctypes.addressof(self._pointers)
        self.step: Step | None = None  # whose arguments are in the memory

        self.handle, self.config, self.stream = launcher.function.handle, launcher.function.config(1), 0
        overlap = cuda.CUlaunchAttribute()  # for a kernel that waits for its inputs itself
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config.attrs, self.early = [overlap], False


class _PerThread(threading.local):
    def __init__(self, launcher: Launcher) -> None:
        self.block = _ArgumentBlock(launcher)


class _TensorMaps:
    """The tensor maps of a block, by their offsets, for a driver that must set their addresses itself."""

    def __init__(self, start: int) -> None:
        self._start = start

    def __setitem__(self, offset: int, address: int) -> None:
        tensormap.set_address(self._start + offset, address)
