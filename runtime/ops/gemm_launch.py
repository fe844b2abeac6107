"""Schedules a kernel on the GEMM skeleton, and names its arguments."""

import math
from collections.abc import Mapping

from .. import cost
from ..core.manifest import Kernel
from ..planning import tensormap
from ..planning.launch import HostScalar, Launch, Value
from ..planning.plan import Planner, Report
from ..planning.tensormap import Im2col
from ..planning.views import View
from ..schedule import Choice, Problem
from . import repack
from .gemm_arguments import Arguments, batched, merges
from .gemm_spec import Spec, spec_of


def usable(view: View) -> bool:
    return not view.elements or (merges(view) and tensormap.addressable(batched(view)))


def layout_of(view: View, k_major: str, other: str) -> str:
    """The layout that takes `[..., M or N, K]` as it is, or failing that with a copy that need not transpose."""
    if usable(view) or usable(view.transposed()):
        return k_major if usable(view) else other
    return other if view.strides[-2] == 1 and view.strides[-1] != 1 else k_major


def oriented(arguments: Arguments, spec: Spec) -> list[View]:
    """A and the parts of B, each with the axis that the kernel reads contiguously last."""
    a = arguments.a if spec.layout["a"] == "row" else arguments.a.transposed()
    return [a, *(part if spec.layout["b"] == "col" else part.transposed() for part in arguments.b)]


def rank(planner: Planner, kernel: Kernel, problem: Problem, choice: Choice | None) -> tuple[int, float]:
    """How far its cluster is over the SM limit, and then its time."""
    spec = spec_of(kernel)
    workers = cost.likely_workers(planner.sms, spec.tiling, planner.device)
    time, _ = cost.best_schedule(problem, spec.tiling, planner.device, workers, spec.choice(choice))
    return max(0, math.prod(spec.cluster) - planner.sms), time


def launch(
    planner: Planner,
    arguments: Arguments,
    problem: Problem,
    kernel: Kernel,
    choice: Choice | None,
    mainloop: Mapping[str, Value] | None = None,
    walk: Im2col | None = None,
) -> Report:
    """`mainloop` has the values that only another mainloop takes. It may bring its own `a`, which TMA may `walk`."""
    spec, blocks = spec_of(kernel), kernel.launch.cluster
    workers = workers_of(planner, kernel)
    time, work = cost.best_schedule(problem, spec.tiling, planner.device, workers, spec.choice(choice))
    values: dict[str, Value] = {"m": problem.m, "n": problem.n, "k": problem.k, **work._asdict(), **(mainloop or {})}
    values |= scratch_values(planner, spec.tiling.scratch_bytes(work.shared_tiles, work.slots))

    out = arguments.out
    direct = merges(out) and (out.shape[-1] == 1 or out.strides[-1] == 1)
    values |= output_values(out if direct else (staged := repack.packed_like(planner, out)))

    boxes = boxes_of(kernel)
    for key, view in zip(("a", "b", "b_up"), oriented(arguments, spec), strict=False):
        if key not in values:
            values |= matrix_values(planner, key, view, spec.layout[key[0]] == ("row" if key == "a" else "col"), boxes)
    for key, kind in arguments.formula.operands:
        values |= operand_values(planner, key, kind, arguments.operands[key])

    planner.launches.append(Launch(kernel, work.workers * blocks, values, boxes, {"a": walk} if walk else {}))
    if not direct:
        repack.copy(planner, staged, out)
    return planner.report(kernel, work.kind, work.workers * blocks, time)


def scratch_values(planner: Planner, sizes: Mapping[str, int]) -> dict[str, Value]:
    return {key: planner.scratch(key, (size // 4,), (1,), "fp32") if size else None for key, size in sizes.items()}


def workers_of(planner: Planner, kernel: Kernel) -> int:
    """The clusters that run at once."""
    tiling = spec_of(kernel).tiling
    if tiling.resident:
        return cost.likely_workers(planner.sms, tiling, planner.device)
    most = planner.max_clusters(kernel) or cost.likely_workers(planner.device.sms, tiling, planner.device)
    return max(1, min(planner.sms // kernel.launch.cluster, most))


def boxes_of(kernel: Kernel) -> dict[str, tuple[int, ...]]:
    return {parameter.name: parameter.box for parameter in kernel.launch.parameters if parameter.box}


def matrix_values(
    planner: Planner, key: str, view: View, k_major: bool, boxes: dict[str, tuple[int, ...]]
) -> dict[str, Value]:
    """Where a factor is, which has been oriented. If it has a tensor map, adds its edge's box to `boxes`."""
    extent = view.shape[-2 if k_major else -1]
    if not view.elements:  # every load is out of bounds, so any aligned address will do
        view = planner.scratch(key, (1, 1, 1), (0, 0, 0), view.dtype)
    view = batched(view if usable(view) else repack.packed_copy(planner, view))
    if key not in boxes:
        return address_values(key, view)
    inner, outer, _ = boxes[key]
    boxes[f"{key}_edge"] = (inner, extent % outer, 1)
    whole, edge = extent >= outer or not k_major, extent % outer and k_major
    return {
        key: view if whole else None,
        f"{key}_edge": view if edge else None,
        f"{key}_batched": int(view.strides[0] != 0),
    }


def address_values(key: str, view: View) -> dict[str, Value]:
    """Of `[batch, rows, columns]`, for copies that threads make. The strides are in bytes."""
    batch_stride, stride = (x * view.size for x in view.strides[:2])
    return {f"{key}_data": view, f"{key}_stride": stride, f"{key}_batch_stride": batch_stride}


def output_values(out: View) -> dict[str, Value]:
    target = batched(out)
    # TMA clips a row's last store to whole 16-byte units.
    mapped = tensormap.addressable(target) and target.shape[2] * target.size % 16 == 0
    values: dict[str, Value] = {"d": target if mapped else None, "d_mapped": int(mapped), "d_data": target}
    return values | {"d_stride": target.strides[1], "d_batch_stride": target.strides[0]}


def operand_values(planner: Planner, name: str, kind: str, operand: View | HostScalar) -> dict[str, Value]:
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
