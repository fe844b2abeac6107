"""Takes a call through its operation's three steps, and turns the launches that they queue into a plan."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core import manifest, tensormap
from ..core.errors import ArgumentError, ArgumentTypeError, BundleError, RepackError
from ..core.launch import Launcher, Patch, Step
from ..core.manifest import Kernel
from ..tracing import opaque
from .arguments import HostScalar, Mapped
from .call import Call
from .operation import Operation
from .planner import Launch, Outcome, Planner
from .views import Layout, View

_NO_TENSOR_MAP = bytes(tensormap.BYTES)
# Those that a manifest may give to each kind of value but an integer.
_PARAMETER_TYPES = {Mapped: ["tensor_map"], View: ["pointer"], type(None): ["tensor_map", "pointer"]}
_PARAMETER_TYPES |= {HostScalar: ["float32"], float: ["float32"]}

Result = tuple[tuple[int, ...], tuple[int, ...], str]  # the shape, strides and dtype of an array to allocate
# An output's slot and another array's, the distances between their addresses at which the two may overlap, whether
# they may be the very same view, and what to say if they do overlap.
Hazard = tuple[int, int, int, int, bool, str]


@dataclass(frozen=True)
class Report:
    """What a call would do."""

    kernel: str | None  # None when the output is empty and nothing is launched
    schedule: str | None
    sms: int
    scratch_bytes: int
    repacks: tuple[str, ...]  # the arguments that are copied
    estimated_us: float
    sizes: tuple[int, ...] = ()  # by which a tuning knows the problem


class Plan(NamedTuple):
    """Everything about a call that its shapes, strides and options decide. It holds no device memory."""

    device: int
    steps: Sequence[Step]
    results: Sequence[Result]  # those that the caller has not given
    scratch_bytes: int
    hazards: Sequence[Hazard]
    repacking: str  # says what is copied, if anything is
    pack: Callable[[Sequence[Any]], Any] | None  # makes what is returned of the outputs, unless there is a lone one


def call_of(
    op: Operation,
    options: Any,
    names: Sequence[str],
    layouts: Sequence[Layout | None],
    inputs: int,
    name: str | None,
    named: Sequence[Kernel],
) -> Call[Any]:
    """Makes the checks that all operations share. A layout is None for a number, and the first `inputs` are inputs."""
    call = Call(options, {}, {}, [], name, named)
    for slot, (key, layout) in enumerate(zip(names, layouts, strict=True)):
        is_operand = len(op.arrays) <= slot < inputs and key not in op.optional_arrays
        if layout is None and not is_operand:
            raise ArgumentTypeError(f"{key} must be an array, not a number.")
        if layout is None:
            call.operands[key] = HostScalar(slot)
            continue
        if layouts[0] and layout.device != layouts[0].device:
            raise ArgumentError(f"{key} is on device {layout.device}, and {names[0]} on device {layouts[0].device}.")
        if layout.dtype not in op.dtypes:
            raise ArgumentTypeError(f"{key} has dtype {layout.dtype}, and must be one of {', '.join(op.dtypes)}.")
        view = View(key, slot, 0, layout.shape, layout.strides, layout.dtype, layout.misalignment)
        if view.misalignment % view.size:
            raise ArgumentError(
                f"{key} starts in the middle of an element: its address must be a multiple of {view.size}."
            )
        if slot >= inputs and layout.readonly:
            raise ArgumentError(f"{key} is read-only.")
        if slot >= inputs:
            call.outputs.append(view)
        elif is_operand:
            call.operands[key] = view
        else:
            call.arrays[key] = view
    return call


def run_steps(op: Operation, call: Call[Any], planner: Planner) -> Outcome:
    """Leaves the launches in the planner."""
    checked = op.infer(call)
    call.check_outputs()
    chosen = op.choose(planner, checked)
    return Outcome(None, 0, schedule=None) if chosen is None else op.bind(planner, chosen)


def make_report(op: Operation, call: Call[Any], planner: Planner) -> Report:
    kernel, blocks, estimated_us, schedule, sizes = run_steps(op, call, planner)
    return Report(
        kernel.name if kernel else None,
        None if schedule is None else str(schedule),
        min(blocks, planner.device.sms),
        planner.scratch_bytes,
        tuple(dict.fromkeys(planner.repacks)),
        round(estimated_us, 1),
        sizes,
    )


def make_plan(op: Operation, call: Call[Any], planner: Planner, may_repack: bool) -> Plan:
    """Compiles and loads the kernels that it needs. The thread must be on the planner's device."""
    given = len(call.outputs)
    kernel, repacking = run_steps(op, call, planner).kernel, ""
    if planner.repacks and kernel:
        repacking = (
            f"kernel '{kernel.name}' needs a copy of {' and '.join(dict.fromkeys(planner.repacks))}, whose layout or"
            f" alignment it cannot take. {op.repack_advice}"
        )
        if not may_repack:
            raise RepackError(repacking)
    steps = tuple(_step(planner.store.launcher(x.kernel, planner.device), x) for x in planner.launches)
    results = tuple((view.shape, view.strides, view.dtype) for view in call.outputs[given:])
    hazards = _hazards(call, given, planner.in_place)
    return Plan(planner.device.index, steps, results, planner.scratch_bytes, hazards, repacking, packer_of(call))


def packer_of(call: Call[Any]) -> Callable[[Sequence[Any]], Any] | None:
    return _packer(call.result_type, tuple(map([view.name for view in call.outputs].index, call.declared)))


@functools.lru_cache(maxsize=1024)
def _packer(kind: Any, order: tuple[int, ...]) -> Callable[[Sequence[Any]], Any] | None:
    """`order` has the place of each result among the caller's outputs and the new ones."""
    if kind is None and len(order) == 1:
        return None
    return lambda outputs: tuple.__new__(kind or tuple, map(outputs.__getitem__, order))


def _step(launcher: Launcher, launch: Launch) -> Step:
    packed: list[Any] = []
    patches: list[Patch] = []
    for parameter in launch.kernel.launch.parameters:
        if parameter.name not in launch.values:
            raise BundleError(
                f"kernel '{launch.kernel.name}' takes '{parameter.name}', which this runtime does not know."
            )
        value, place = launch.values[parameter.name], launcher.places[parameter.name]
        if parameter.type not in _PARAMETER_TYPES.get(type(value), ("int32", "int64")):
            raise manifest.damaged(launch.kernel)
        value = None if isinstance(value, Mapped) and not value.used else value
        if isinstance(value, Mapped):
            encode, box = launcher.encoders[parameter.name].encode, value.box or parameter.box
            packed.append(opaque(encode)(*value.axes(), box, value.walk))
            patches.append((*place, value.view.slot, value.view.offset))
        elif isinstance(value, View | HostScalar):
            packed.append(0)
            patches.append((*place, value.slot, value.offset if isinstance(value, View) else 0))
        else:
            packed.append((_NO_TENSOR_MAP if parameter.type == "tensor_map" else 0) if value is None else value)
    return launcher, launch.blocks, opaque(launcher.pack)(*packed), tuple(patches)


def _hazards(call: Call[Any], given: int, in_place: Sequence[tuple[str, str]]) -> tuple[Hazard, ...]:
    hazards = []
    inputs = [view for view in (*call.arrays.values(), *call.operands.values()) if isinstance(view, View)]
    for index, out in enumerate(call.outputs[:given]):
        low, high = out.span()
        for view in (*inputs, *call.outputs[:index]):
            if view.elements and out.elements:
                first, last = view.span()
                may_be_same = (out.name, view.name) in in_place and view is call.operands.get(view.name)
                fault = " overlaps ".join(call.labels.get(x.name, x.name) for x in (out, view))
                hazards.append((out.slot, view.slot, first - high, last - low, may_be_same, fault))
    return tuple(hazards)
