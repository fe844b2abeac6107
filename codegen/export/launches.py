"""The launches that the runtime plans for a call, with each argument as C++."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core import tensormap
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel, Parameter
from cutlass_codegen.runtime.dtypes import ALL_DTYPES
from cutlass_codegen.runtime.epilogue import MAIN
from cutlass_codegen.runtime.planning.arguments import HostScalar, Mapped, Value, fields
from cutlass_codegen.runtime.planning.planner import Launch
from cutlass_codegen.runtime.planning.views import ALIGNMENT, View
from cutlass_codegen.runtime.product.ports import Aligned, IndexedAxis, OperandBatches, axis_prefix

from ..checks.calls import Array
from ..ops import OPERATIONS
from ..rehearsal import Rehearsal, rehearse
from .arithmetic import Code

_CASTS = {"int32": "int({})", "int64": "int64_t({})"}


class Parameters(NamedTuple):
    """The launcher's own, between the shape and the scratch."""

    arrays: dict[str, Array | None]  # and the scalars, as the call's slots number them
    outputs: list[str]
    free: dict[str, Array]  # those with computed indices, by their names in the program

    def extents(self) -> dict[str, list[str]]:
        return {f"x_{name}": _extents(name, x) for name, x in self.free.items()}


class Written(NamedTuple):
    kernel: Kernel
    blocks: Any
    arguments: dict[str, Code]


class Plan(NamedTuple):
    scratch_bytes: Any
    launches: list[Written]


def parameters_of(planner: Rehearsal, kernel: Kernel, shape: dict[str, int]) -> Parameters:
    call = OPERATIONS[kernel.op].call(kernel.spec, shape)
    outputs = {name if name == MAIN else f"x_{name}": x for name, x in call.outputs.items()}
    inputs = {"x_" * (name in call.operands) + name.replace(".", "_"): x for name, x in planner.arguments.items()}
    free = {name: x for name, x in {**call.operands, **call.outputs}.items() if x and x.free_axes}
    return Parameters(inputs | outputs, [*outputs], free)


def plan_of(kernel: Kernel, device: Device, parameters: Parameters, shape: dict[str, int]) -> Plan:
    """The sizes may be symbols."""
    planner, names = rehearse(kernel, shape, device), [f"in->{x}" for x in (*parameters.arrays, "scratch")]
    return Plan(planner.scratch_bytes, [_written(x, names, parameters.free) for x in planner.launches])


def _extents(name: str, array: Array) -> list[str]:
    """The launcher's parameters for the axes of an array with computed indices. The kernel's have the same names."""
    return [fields(IndexedAxis, axis_prefix(name, axis))[0].parameter for axis in range(array.free_axes)]


def _free_arguments(launch: Launch, name: str, array: Array) -> Iterator[tuple[str, str]]:
    """Those that follow from the extents that the launcher is given."""
    extents = [f"in->{x}" for x in _extents(name, array)]
    for axis, extent in enumerate(extents):
        yield extent.removeprefix("in->"), extent
        yield (
            fields(IndexedAxis, axis_prefix(name, axis))[1].parameter,
            " * ".join(["int64_t(1)", *extents[axis + 1 :]]),
        )
    if launch.values.get(batch_stride := fields(OperandBatches, name)[0].parameter):
        yield batch_stride, " * ".join(["int64_t(1)", *extents])
    if launch.values.get(aligned := fields(Aligned, name)[0].parameter):
        yield aligned, f"int({extents[-1]} % {ALIGNMENT // ALL_DTYPES[array.dtype].size} == 0)"


def _written(launch: Launch, names: Sequence[str], free: Mapping[str, Array]) -> Written:
    given = {key: Code(text) for name, array in free.items() for key, text in _free_arguments(launch, name, array)}
    parameters = launch.kernel.launch.parameters
    arguments = {x.name: given.get(x.name) or _argument(launch.values[x.name], x, names) for x in parameters}
    return Written(launch.kernel, launch.blocks, arguments)


def _argument(value: Value, parameter: Parameter, names: Sequence[str]) -> Code:
    """As an expression of the parameter's size."""
    if isinstance(value, HostScalar):
        return Code(names[value.slot])
    if isinstance(value, View):
        at_start = isinstance(value.offset, int) and not value.offset
        return Code(names[value.slot]) if at_start else Code(f"at({names[value.slot]}, {{}})", (value.offset,))
    if value is None or (isinstance(value, Mapped) and value.used is False):
        return Code("CUtensorMap{{}}" if parameter.type == "tensor_map" else "nullptr")
    if not isinstance(value, Mapped):
        return Code(f"float({value})") if parameter.type == "float32" else Code(_CASTS[parameter.type], (value,))
    encoder = tensormap.Encoder(*tensormap.Encoder.key(parameter))
    lists = *value.axes(), value.box or parameter.box or (), *(value.walk or ())
    described = Code.braced([Code(encoder.dtype.name), Code(encoder.swizzle.name), *map(Code.braced, lists)])
    encoded = Code("maps.encode({}, {})", (_argument(value.view, parameter, names), described))
    return encoded if value.used is True else Code("({}) ? {} : CUtensorMap{{}}", (value.used, encoded))
