"""One kernel launch: described once, and packed into an argument block that later calls only patch."""

import ctypes
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from ..core import archs, driver
from ..core.errors import BundleError
from ..core.manifest import Kernel, Parameter
from .tensormap import Im2col, TensorMap
from .views import View

_CELLS: dict[str, Any] = {
    "pointer": ctypes.c_uint64,
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "float32": ctypes.c_float,
}


class HostScalar(NamedTuple):
    slot: int


# A View becomes a pointer or a tensor map, as the manifest says. None leaves either one zero.
Value = float | View | HostScalar | None


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    values: Mapping[str, Value]
    boxes: Mapping[str, tuple[int, ...]] = {}  # overrides the manifest's, for tensor maps at an edge
    walks: Mapping[str, Im2col] = {}  # makes these tensor maps im2col


class ArgumentBlock:
    """Belongs to one thread. The driver copies the arguments during a launch, so the block is free on return."""

    def __init__(self, launch: Launch, function: driver.Function, slots: Sequence[Any]) -> None:
        self._name = launch.kernel.name
        self._function = function.handle
        self._cells: list[object] = []
        self._patches: list[tuple[int, int, Any]] = []  # (slot, offset, cell) of each address and host scalar
        pointers = [self._add(parameter, launch, slots) for parameter in launch.kernel.launch.parameters]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self._address = ctypes.addressof(self._pointers)
        self._stream = 0

        self._config = function.config(launch.blocks)
        if archs.launches_early(launch.kernel.arch):  # it waits for its inputs itself
            overlap = cuda.CUlaunchAttribute()
            overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [overlap], 1

    def launch(self, slots: Sequence[Any], stream: int) -> None:
        for slot, offset, cell in self._patches:
            cell.value = slots[slot] + offset
        if stream != self._stream:
            self._config.hStream = cuda.CUstream(stream)
            self._stream = stream
        (status,) = cuda.cuLaunchKernelEx(self._config, self._function, self._address, 0)
        if status:
            raise driver.failure(status, f"launching kernel '{self._name}'")

    def _add(self, parameter: Parameter, launch: Launch, slots: Sequence[Any]) -> int:
        """Returns where the argument's bytes are."""
        if parameter.name not in launch.values:
            raise BundleError(f"kernel '{self._name}' takes '{parameter.name}', which this runtime does not know.")
        value = launch.values[parameter.name]
        if parameter.type == "tensor_map":
            self._cells.append(tensor_map := TensorMap())
            if isinstance(value, View):
                parameter = dataclasses.replace(parameter, box=launch.boxes.get(parameter.name, parameter.box))
                cell = tensor_map.encode(
                    parameter, value, slots[value.slot] + value.offset, launch.walks.get(parameter.name)
                )
                self._patches.append((value.slot, value.offset, cell))
            return tensor_map.pointer
        self._cells.append(cell := _CELLS[parameter.type](value if isinstance(value, int | float) else 0))
        if isinstance(value, View | HostScalar):
            self._patches.append((value.slot, value.offset if isinstance(value, View) else 0, cell))
        return ctypes.addressof(cell)
