"""Has the runtime plan a kernel's call on descriptions of its arrays, with no GPU and no compiler."""

import dataclasses
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core import archs
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, Format
from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.planning.operation import Operation
from cutlass_codegen.runtime.planning.plan import call_of, run_steps
from cutlass_codegen.runtime.planning.planner import Planner
from cutlass_codegen.runtime.planning.select import Request, Selection, Selector
from cutlass_codegen.runtime.planning.views import ALIGNMENT, Layout, dense_strides
from cutlass_codegen.runtime.quantized import layout as packed
from cutlass_codegen.runtime.quantized.weight import QuantizedWeight
from cutlass_codegen.runtime.scaled import Scaled, scales_shape

from .checks.calls import Array
from .ops import OPERATIONS, helpers_of
from .prebuilt import Built, library_of


class Demand(NamedTuple):
    """What a call asks of whichever kernel serves it."""

    request: Request
    problem: Any

    def us(self, kernel: Kernel, device: Device) -> float:
        return self.request.estimate(kernel, self.problem, device, device.sms).us


@dataclasses.dataclass
class Rehearsal(Planner):
    demands: list[Demand] = dataclasses.field(default_factory=list)
    arguments: dict[str, Array | None] = dataclasses.field(default_factory=dict)  # the call's inputs, by their slots

    def __post_init__(self) -> None:
        self.review = self._note

    def _note(self, selector: Selector, problem: Any, selection: Selection) -> Selection:
        self.demands.append(Demand(selector.request, problem))
        return selection


def typical_device(arch: str, sms: int | None = None) -> Device:
    """To plan for, where no GPU need be present."""
    facts = archs.facts(arch)
    return Device(0, arch, archs.capability_of(arch), sms or facts.sms, facts.bytes_per_us)


def rehearse(kernel: Kernel, shape: dict[str, int], device: Device) -> Rehearsal:
    """Goes through the library's own method, so that the options are as the operation expects them."""
    library = library_of([Built(x) for x in (kernel, *(helper.kernel for helper in helpers_of(kernel)))])
    planner = Rehearsal(library._store, device, device.sms, kernel.name, may_load=False)
    call = OPERATIONS[kernel.op].call(kernel.spec, shape)

    def plan(op: Operation, name: str, options: Any, arrays: Any, _: None, named: dict[str, Any], *rest: Any) -> None:
        given = {**dict(zip(op.arrays, arrays, strict=True)), **named, **call.operands}
        planner.arguments = given
        layouts = [array and _layout(array) for array in (*given.values(), *call.outputs.values())]
        run_steps(op, call_of(op, options, [*given, *call.outputs], layouts, len(given), name, [kernel]), planner)

    beside = next(iter(call.arrays.values())).dtype
    method = getattr(library._variant(kernel.name, plan), kernel.op)
    method(*(_wrapped(array, beside) for array in call.arrays.values()), **call.options)
    return planner


def _wrapped(array: Array, beside: str) -> Any:
    """As a `Scaled` or a `QuantizedWeight` of descriptions, if it is one."""
    if array.scales:
        return Scaled(array, Array(scales_shape(array.shape, array.scales), "fp32"), array.scales)
    if not array.block:
        return array
    layout = weight_layout(array, beside)
    factors = Array(layout.factors_shape, "int32" if layout.kind else beside if beside in FLOATS else "bf16")
    multipliers = Array((*array.shape[:-2], 1, array.shape[-1]), "fp32") if layout.kind else None
    return QuantizedWeight(Array(layout.words_shape, "int32"), factors, None, layout, multipliers)


def weight_layout(array: Array, beside: str) -> packed.Layout:
    """With every term that a weight of its type may have."""
    bits, kind = Format.of(beside, array.dtype, block=array.block).b.bits, array.dtype * (array.dtype in FLOAT4_GROUPS)
    return packed.Layout(array.shape, bits, array.block, ("scales",) if kind else packed.TERMS, kind)


def _layout(array: Array) -> Layout:
    if array.free_axes:  # the plan must not depend on them, so they are as a kernel likes them best
        free = (round_up(extent, ALIGNMENT) for extent in array.shape[-array.free_axes :])
        array = array._replace(shape=(*array.shape[: -array.free_axes], *free))
    strides = dense_strides(array.shape)
    if array.order == "col":
        strides = (*strides[:-2], 1, array.shape[-2])
    return Layout(array.shape, strides, array.dtype, 0, 0)
