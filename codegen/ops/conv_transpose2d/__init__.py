"""A transposed convolution. Its kernels are a convolution's, at stride 1, which a call launches for each phase."""

import dataclasses
from typing import Any

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.ops.conv_transpose2d.infer import epilogue_fault

from ...errors import RuleError
from ...product.design import types_of
from ...render import Design
from .. import conv2d
from ..conv2d.config import Config
from . import calls, workloads


def _design(config: Config, family: str) -> Design:
    if reason := epilogue_fault(types_of(config).formula):
        raise RuleError("epilogue", reason)
    if config.patch and config.patch.stride > 1:
        raise RuleError("patch", "this is the geometry of a phase, whose stride is always 1.")
    return conv2d.OPERATION.design(config, family)


def _explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    """The schedule is that of the phase with the most taps."""
    phase = shape and shape | {"size": ceil_div(shape["size"], shape["stride"]), "stride": 1}
    return conv2d.OPERATION.explain(design, phase, device)


OPERATION = dataclasses.replace(
    conv2d.OPERATION,
    name="conv_transpose2d",
    aliases=(),
    also_serves=(),
    design=_design,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=calls.compare,
    explain=_explain,
    benchmarks=workloads.BENCHMARKS,
)
