"""Runs a kernel on random data, into poisoned outputs, and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.library import Library

from ..ops import OPERATIONS
from .calls import Case
from .device_array import DeviceArrays
from .inputs import Inputs


class Check(NamedTuple):
    kernel: str
    shape: str
    ratio: float  # of the worst element's error to its tolerance
    worst: str

    @property
    def passed(self) -> bool:
        return self.ratio <= 1


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    """On these shapes, or else the kernel's own, or else its operation's awkward ones."""
    operation = OPERATIONS[kernel.op]
    cases = [Case(operation.shape_text(x), operation.call(kernel.spec, x)) for x in shapes or kernel.spec["shapes"]]
    parameters = {"", *(x.name for x in kernel.launch.parameters)}
    for label, call, needs in cases or operation.awkward_cases(kernel.spec, device.sms):
        if needs not in parameters:
            continue
        inputs = Inputs(operation.with_every_output(call), DeviceArrays())
        inputs.run(library[kernel.name])
        worst, where = operation.compare(inputs.values())
        if all(output.guards_intact() for output in inputs.outputs):
            yield Check(
                kernel.name,
                label,
                worst.ratio,
                f"{list(worst.at)}{where}: {worst.got:.7g}, expected {worst.expected:.7g}",
            )
        else:
            yield Check(kernel.name, label, math.inf, "memory outside the output was written")
