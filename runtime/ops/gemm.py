"""Plans a GEMM: checks the call, chooses a kernel, and lays its arguments out."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .. import cost, epilogue, manifest, tensormap
from ..driver import Device
from ..dtypes import DTYPES as DTYPES
from ..dtypes import dtype_name
from ..errors import ArgumentError, ArgumentTypeError, BundleError, no_kernel
from ..launch import HostScalar, Launch, Value
from ..manifest import Kernel
from ..plan import AnyKernel, Planner, Report
from ..schedule import Choice, Problem, Schedule, Tiling, choice_of
from ..views import View
from . import repack
from .gemm_arguments import Arguments, batched, merges
from .operands import read_formula

ARRAYS = ("a", "b")
OUTPUTS = ("out",)


@dataclass(frozen=True)
class Spec:
    """A GEMM kernel in the manifest. The keys and values are those of the config, with nothing left to derive."""

    dtype: dict[str, str]
    layout: dict[str, Literal["row", "col"]]
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    pingpong: bool
    schedule: str
    splits: int | None
    raster: str
    epilogue: str
    operands: dict[str, str]
    shapes: tuple[dict[str, int], ...]

    def choice(self, asked: Choice | None) -> Choice:
        """A call overrides the config, except that a data-parallel kernel has no code for anything else."""
        return asked if asked and self.schedule != "data_parallel" else (self.schedule, self.splits)

    @functools.cached_property
    def tiling(self) -> Tiling:
        gated = epilogue.parse(self.epilogue).gated
        return Tiling(self.tile, self.warps, self.cluster, self.stages, self.pingpong, gated, self.raster)


@dataclass(frozen=True)
class GemmRequest:
    device: Device
    sms: int
    problem: Problem
    dtype: dict[str, str]
    layout: dict[str, str]
    epilogue: str
    operands: dict[str, str]
    op: str = "gemm"

    @property
    def arch(self) -> str:
        return self.device.arch

    @property
    def gated(self) -> bool:
        return epilogue.parse(self.epilogue).gated

    def config(self) -> dict[str, object]:
        keys = {"name": f"gemm_{self.dtype['a']}", "op": "gemm", "dtype": self.dtype, "layout": self.layout}
        return {**keys, "epilogue": self.epilogue * (self.epilogue != "acc"), "operands": self.operands}


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    known = spec.dtype.keys() == {"a", "b", "out"} and spec.layout.keys() == {"a", "b"}
    known &= {*spec.dtype.values(), *spec.operands.values()} <= DTYPES.keys()
    if not known or min(*spec.tile, *spec.warps, *spec.cluster, spec.stages) < 1:
        raise BundleError(f"the manifest's kernel '{kernel.name}' is damaged. Run `codegen emit` again.")
    return spec


def plan(
    planner: Planner,
    operand_names: Sequence[str],
    name: str | None,
    source: object,
    out_dtype: object,
    schedule: object,
    splits: object,
) -> tuple[Report, Sequence[View]]:
    a, b = _factors(planner)
    choice = None if schedule is None and splits is None else choice_of(schedule, splits)
    named = [spec_of(kernel) for kernel in planner.offer(AnyKernel("gemm", planner.device.arch))] if name else []
    operands = dict(zip(operand_names, planner.inputs[2:], strict=True))
    formula = read_formula(epilogue.EPILOGUE, named[0].epilogue if named and source is None else source, operands)
    given = Arguments.of(planner, a, b, formula, operands, _out_dtype(planner, out_dtype, a.dtype, named))
    arguments = given.folded()

    request = GemmRequest(
        planner.device,
        planner.sms,
        arguments.problem(),
        {"a": a.dtype, "b": b.dtype, "out": arguments.out.dtype},
        {"a": _layout(arguments.a, "row", "col"), "b": _layout(arguments.b[0], "col", "row")},
        formula.text,
        {key: view.dtype for key, view in operands.items() if isinstance(view, View)},
    )
    kernels = [kernel for kernel in planner.offer(request) if _serves(spec_of(kernel), request)]
    if not kernels:
        raise _no_kernel(request, name, named)
    if choice and choice[0] in ("split_k", "stream_k"):
        kernels = [kernel for kernel in kernels if spec_of(kernel).schedule != "data_parallel"]
        if not kernels:
            raise ArgumentError(f"schedule is {choice[0]}, and the kernels for this call are data_parallel only.")
    if not arguments.out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()

    kernel = _choose(planner, arguments, request, kernels, choice)
    spec = spec_of(kernel)
    resident = planner.max_clusters(kernel) or cost.likely_workers(planner.device.sms, spec.cluster)
    workers = max(1, min(planner.sms // math.prod(spec.cluster), resident))
    time, work = cost.best_schedule(request.problem, spec.tiling, planner.device, workers, spec.choice(choice))
    _launch(planner, arguments, kernel, work)
    sms, repacks = work.workers * math.prod(spec.cluster), tuple(dict.fromkeys(planner.repacks))
    return Report(kernel.name, work.kind, sms, planner.scratch_bytes, repacks, round(time, 1)), given.in_place(operands)


def _factors(planner: Planner) -> tuple[View, View]:
    a, b = planner.inputs[:2]
    if isinstance(a, HostScalar) or isinstance(b, HostScalar):
        raise ArgumentTypeError("a and b must be arrays, not numbers.")
    for view, axes in ((a, "[..., M, K]"), (b, "[..., K, N]")):
        if len(view.shape) < 2:
            raise ArgumentError(f"{view.name} has shape {list(view.shape)}, and must be {axes}.")
    if a.dtype != b.dtype or a.size != 2:
        raise ArgumentTypeError(f"a is {a.dtype} and b is {b.dtype}; they must both be fp16 or both be bf16.")
    if a.shape[-1] != b.shape[-2]:
        hint = " For a weight stored as [N, K], pass its transpose." if a.shape[-1] == b.shape[-1] else ""
        raise ArgumentError(f"a is {list(a.shape)} and b is {list(b.shape)}, so they disagree about K.{hint}")
    return a, b


def _out_dtype(planner: Planner, wanted: object, input_dtype: str, named: Sequence[Spec]) -> str:
    if wanted is None:
        offered = [spec.dtype["out"] for spec in named if spec.dtype["a"] == input_dtype]
        return (
            planner.out.dtype if planner.out else offered[0] if offered and input_dtype not in offered else input_dtype
        )
    dtype = dtype_name(wanted)
    if dtype not in DTYPES:
        raise ArgumentTypeError(f"out_dtype is {wanted}, and must be one of {', '.join(DTYPES)}.")
    if planner.out and planner.out.dtype != dtype:
        raise ArgumentTypeError(f"out is {planner.out.dtype}, and out_dtype is {dtype}.")
    return dtype


def _layout(view: View, k_major: str, other: str) -> str:
    """The layout that takes `[..., M or N, K]` as it is, or failing that with a copy that need not transpose."""
    if _usable(view) or _usable(view.transposed()):
        return k_major if _usable(view) else other
    return other if view.strides[-2] == 1 and view.strides[-1] != 1 else k_major


def _usable(view: View) -> bool:
    return not view.elements or (merges(view) and tensormap.addressable(batched(view)))


def _serves(spec: Spec, request: GemmRequest) -> bool:
    return (spec.dtype, spec.epilogue, spec.operands) == (request.dtype, request.epilogue, request.operands)


def _no_kernel(request: GemmRequest, name: str | None, named: Sequence[Spec]) -> Exception:
    if not name:
        return no_kernel(request.config())
    spec = next((spec for spec in named if spec.dtype["a"] == request.dtype["a"]), named[0])
    if spec.epilogue != request.epilogue:
        return ArgumentError(f"kernel '{name}' has the epilogue '{spec.epilogue}', not '{request.epilogue}'.")
    pairs = [(spec.dtype, request.dtype), (spec.operands, request.operands)]
    key, takes, got = next((key, x[key], y[key]) for x, y in pairs for key in y if x[key] != y[key])
    return ArgumentTypeError(f"kernel '{name}' takes {key} as {takes}, not {got}.")


def _oriented(arguments: Arguments, spec: Spec) -> list[View]:
    """A and the parts of B, each with the axis that the kernel reads contiguously last."""
    a = arguments.a if spec.layout["a"] == "row" else arguments.a.transposed()
    return [a, *(part if spec.layout["b"] == "col" else part.transposed() for part in arguments.b)]


def _choose(
    planner: Planner,
    arguments: Arguments,
    request: GemmRequest,
    kernels: Sequence[Kernel],
    choice: Choice | None,
) -> Kernel:
    @functools.cache
    def copied_bytes(*layout: str) -> int:
        spec = next(spec for spec in map(spec_of, kernels) if tuple(spec.layout.values()) == layout)
        return sum(view.elements * view.size for view in _oriented(arguments, spec) if not _usable(view))

    def rank(kernel: Kernel) -> tuple[int, bool, float]:
        spec = spec_of(kernel)
        copied = copied_bytes(*spec.layout.values())
        workers = cost.likely_workers(planner.sms, spec.cluster)
        time, _ = cost.best_schedule(request.problem, spec.tiling, planner.device, workers, spec.choice(choice))
        over_limit = max(0, math.prod(spec.cluster) - planner.sms)
        return over_limit, planner.avoid_repacks and copied > 0, time + cost.copy_us(copied, planner.device)

    return min(kernels, key=rank)


def _launch(planner: Planner, arguments: Arguments, kernel: Kernel, work: Schedule) -> None:
    spec, problem = spec_of(kernel), arguments.problem()
    values: dict[str, Value] = {"m": problem.m, "n": problem.n, "k": problem.k, **work._asdict()}
    for key, size in spec.tiling.scratch_bytes(work).items():
        values[key] = planner.scratch(key, (size // 4,), (1,), "fp32") if size else None

    out = arguments.out
    direct = merges(out) and (out.shape[-1] == 1 or out.strides[-1] == 1)
    target = batched(out if direct else (staged := repack.packed_like(planner, out)))
    # TMA clips a row's last store to whole 16-byte units.
    mapped = tensormap.addressable(target) and problem.n * target.size % 16 == 0
    values |= {"d": target if mapped else None, "d_mapped": int(mapped), "d_data": target}
    values |= {"d_stride": target.strides[1], "d_batch_stride": target.strides[0]}

    boxes = {parameter.name: parameter.box for parameter in kernel.launch.parameters if parameter.box}
    for key, view in zip(("a", "b", "b_up"), _oriented(arguments, spec), strict=False):
        if not problem.k:  # every load is out of bounds, so any aligned address will do
            view = planner.scratch(key, (1, 1, 1), (0, 0, 0), view.dtype)
        view = batched(view if _usable(view) else repack.packed_copy(planner, view))
        extent, k_major = (
            (problem.m, spec.layout["a"] == "row") if key == "a" else (problem.n, spec.layout["b"] == "col")
        )
        inner, outer, _ = boxes[key]
        boxes[f"{key}_edge"] = (inner, extent % outer, 1)
        values[key] = view if extent >= outer or not k_major else None
        values[f"{key}_edge"] = view if extent % outer and k_major else None
        values[f"{key}_batched"] = int(view.strides[0] != 0)

    for key, kind in arguments.formula.operands:
        values |= _operand_values(planner, key, kind, arguments.operands[key])

    planner.launches.append(Launch(kernel, work.workers * math.prod(spec.cluster), values, boxes))
    if not direct:
        repack.copy(planner, staged, out)


def _operand_values(planner: Planner, name: str, kind: str, operand: View | HostScalar) -> dict[str, Value]:
    if isinstance(operand, HostScalar) or kind == "device_scalar":
        return {f"x_{name}": operand}
    if kind == "element":  # read in aligned pairs, none of which may run over the end of a row
        usable = merges(operand) and operand.aligned(2 * operand.size) and operand.shape[-1] % 2 == 0
    else:
        operand = operand.narrowed(-2, 0, 1) if kind == "column" else operand.narrowed(-1, 0, 1).transposed()
        usable = merges(operand)
    view = batched(operand if usable else repack.packed_copy(planner, operand))
    stride = view.strides[1 if kind == "element" else 2]
    return {f"x_{name}": view, f"stride_{name}": stride, f"batch_stride_{name}": view.strides[0]}
