"""Plans a GEMM: checks the call, chooses a kernel, and lays its arguments out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import cost, epilogue
from ..core.driver import Device
from ..core.errors import ArgumentError, ArgumentTypeError, no_kernel
from ..core.manifest import Kernel
from ..dtypes import DTYPES as DTYPES
from ..planning.launch import HostScalar
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.views import View, dense_strides
from ..schedule import Choice, Problem
from . import gemm_launch, repack
from .gemm_arguments import Arguments
from .gemm_launch import layout_of, oriented, usable
from .gemm_spec import Types, spec_of, with_schedule
from .operands import read_formula
from .weights import Quantized

ARRAYS = ("a", "b")
OUTPUTS = ("out",)
REPACK_ADVICE = "Give it rows that start on 16 bytes, or add a kernel for this layout."


@dataclass(frozen=True)
class GemmRequest(Types):
    device: Device
    sms: int
    problem: Problem
    layout: dict[str, str]
    op: str = "gemm"

    @property
    def arch(self) -> str:
        return self.device.arch

    @property
    def gated(self) -> bool:
        return epilogue.parse(self.epilogue).gated

    def config(self) -> dict[str, object]:
        return {"name": f"gemm_{self.dtype['a']}", "op": "gemm", **self.keys(), "layout": self.layout}


def plan(
    planner: Planner,
    operand_names: Sequence[str],
    name: str | None,
    source: object,
    out_dtype: object,
    precision: object,
    schedule: object,
    splits: object,
    packing: object,
) -> tuple[Report, Sequence[View]]:
    operands = dict(zip(operand_names, planner.inputs[2:], strict=True))
    a, b, quantized = _factors(planner, packing, operands)
    named = [spec_of(kernel) for kernel in planner.offer(AnyKernel("gemm", planner.device.arch))] if name else []
    formula = read_formula(epilogue.EPILOGUE, named[0].epilogue if named and source is None else source, operands)
    types = Types.of(planner, (a, b), precision, out_dtype, formula, operands, named, quantized)
    given = Arguments.of(planner, a, b, formula, operands, types.dtype["out"])
    arguments = given.folded()

    # Only 16-bit elements may lie along M, and only beside others.
    layout = {"a": layout_of(arguments.a, "row", "col") if a.size == b.size == 2 else "row"}
    layout["b"] = layout_of(arguments.b[0], "col", "row")
    problem = arguments.problem()
    request = GemmRequest(**types.fields(), device=planner.device, sms=planner.sms, problem=problem, layout=layout)
    kernels = [kernel for kernel in planner.offer(request) if types.served_by(spec_of(kernel))]
    if not kernels:
        raise types.refusal(name, named) if name else no_kernel(request.config())
    kernels, choice = with_schedule(kernels, schedule, splits)
    if not arguments.out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()
    won = planner.tuned([x for x in kernels if spec_of(x).layout == layout], *problem[:4])
    kernel, choice = won if won and not choice else (_choose(planner, arguments, problem, kernels, choice), choice)
    mainloop = None
    if quantized:
        mainloop = quantized.values(planner, formula.gated, repeat := quantized.repeat(arguments.b[0]))
        if quantized.order:
            arguments = replace(arguments, a=_reordered(planner, arguments.a, quantized, repeat))
    return gemm_launch.launch(planner, arguments, problem, kernel, choice, mainloop), given.in_place(operands)


def _factors(
    planner: Planner, packing: object, operands: dict[str, View | HostScalar]
) -> tuple[View, View, Quantized | None]:
    a, b = planner.inputs[:2]
    if isinstance(a, HostScalar) or isinstance(b, HostScalar):
        raise ArgumentTypeError("a and b must be arrays, not numbers.")
    b, quantized = Quantized.take(b, packing, operands)
    for view, axes in ((a, "[..., M, K]"), (b, "[..., K, N]")):
        if len(view.shape) < 2:
            raise ArgumentError(f"{view.name} has shape {list(view.shape)}, and must be {axes}.")
    if a.shape[-1] != b.shape[-2]:
        hint = " For a weight stored as [N, K], pass its transpose." if a.shape[-1] == b.shape[-1] else ""
        raise ArgumentError(f"a is {list(a.shape)} and b is {list(b.shape)}, so they disagree about K.{hint}")
    return a, b, quantized


def _reordered(planner: Planner, a: View, quantized: Quantized, repeat: int) -> View:
    rows = repack.as_rows(planner, a)
    rows = quantized.reordered(planner, rows, rows.shape[0], {"span": a.shape[-2] * repeat})
    strides = (*(rows.strides[0] * x for x in dense_strides(a.shape[:-1])), 1)
    return rows._replace(shape=a.shape, strides=strides).broadcast(a.shape)


def _choose(
    planner: Planner, arguments: Arguments, problem: Problem, kernels: Sequence[Kernel], choice: Choice | None
) -> Kernel:
    @functools.cache
    def copied_bytes(*layout: str) -> int:
        spec = next(spec for spec in map(spec_of, kernels) if tuple(spec.layout.values()) == layout)
        return sum(view.elements * view.size for view in oriented(arguments, spec) if not usable(view))

    def rank(kernel: Kernel) -> tuple[int, bool, float]:
        copied = copied_bytes(*spec_of(kernel).layout.values())
        over_limit, time = gemm_launch.rank(planner, kernel, problem, choice)
        return over_limit, planner.avoid_repacks and copied > 0, time + cost.copy_us(copied, planner.device)

    return min(kernels, key=rank)
