"""The kernels that the JIT chooses among for a product. Each costs a compile, so a layer is offered only a few."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cutlass_codegen.runtime.core.archs import HOPPER, HOPPER_SKELETON
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.errors import DeviceError
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.choose import ProductRequest
from cutlass_codegen.runtime.product.schedule import Choice, Problem, Tiling
from cutlass_codegen.runtime.product.spec import Types, spec_of, tiling_of

from ..designing import arch_tag, formula_tag
from ..errors import RuleError
from ..render import Design
from ..targets import target_for
from ..targets.product import Choices, tile_depth, times, widths_for
from .config import SkeletonConfig

PER_LAYER = 8
# The sizes of M that a layer's kernels are chosen for. Odd numbers of tiles are there because they suit other clusters.
_ROWS = (1, 16, 64, 128, 192, 256, 384, 512, 640, 896, 1024, 1408, 2048, 2688, 4096, 5504, 8192)

Designer = Callable[[Any, str], Design]


def candidates(
    model: type[SkeletonConfig],
    design: Designer,
    usual: Sequence[Choices],
    request: ProductRequest,
    arch: str,
    sms: int,
) -> list[Design]:
    """The kernels that serve a request and pass the rules. `usual` is as `Target.pool` takes it."""
    types, layout = request.types, dict(request.layout)
    b_layout, pool = target_for(arch).pool(types.format, layout.get("b", "col"), types.formula.b_parts, usual)
    orders = tuple((layout | {"b": b_layout} if layout else {}).items())
    scaled = dict.fromkeys(
        x._replace(tile=(x.tile[0], width, tile_depth(types.format, x.tile[2])))
        for x in pool
        for width in widths_for(types.formula, x.tile[1])
    )
    found = (_design(model, design, request.op, types, orders, arch, x) for x in scaled if math.prod(x.cluster) <= sms)
    designs = [x for x in found if x]
    if not designs and arch == HOPPER and types.formula.span > 1:  # the portable tiles come in more widths
        return candidates(model, design, usual, request, arch.removesuffix("a"), sms)
    # A kernel that shares no tiles has more registers in which to load its operands ahead.
    twins = (_design(model, design, request.op, types, orders, arch, _unshared(x.kernel)) for x in designs if _waits(x))
    return designs + [x for x in twins if x]


def _waits(design: Design) -> bool:
    spec = design.kernel.spec
    return "late_bytes" in spec and spec["schedule"] == "auto" and design.kernel.skeleton == HOPPER_SKELETON


def _unshared(kernel: Kernel) -> Choices:
    spec = spec_of(kernel)
    return Choices(spec.tile, spec.cluster, spec.pingpong, spec.stages, "data_parallel")


@functools.lru_cache(maxsize=4096)
def _design(
    model: type[SkeletonConfig],
    design: Designer,
    op: str,
    types: Types,
    layout: tuple[tuple[str, str], ...],
    arch: str,
    choices: Choices,
) -> Design | None:
    cluster = f"c{times(choices.cluster)}" if target_for(arch).has_clusters else ""
    words = "".join(order for _, order in layout), times(choices.tile), cluster, "pingpong" if choices.pingpong else ""
    name = kernel_name(model, types, arch, *words, "unshared" * (choices.schedule != "auto"))
    keys: dict[str, Any] = types.keys() | choices._asdict() | {"layout": dict(layout)}
    try:
        return design(model.model_construct(name=name, op=op, arch=arch, **keys), name)
    except RuleError as error:
        if error.key == "arch":
            raise DeviceError(error.reason) from None
        return None


def shortlist(
    request: ProductRequest, kernels: Sequence[Kernel], problem: Problem, device: Device, sms: int
) -> Sequence[Kernel]:
    """The kernels that together serve this problem's layer best. M plays no part in the choice."""
    k, batch = (
        1 << round(math.log2(max(size, 1))) for size in (problem.k, problem.batch)
    )  # near layers share the work
    pitches = problem.alignments[1], problem.alignments[1], problem.n * problem.out_bytes
    layer = Problem.of(0, problem.n, k, batch, problem.out_bytes, pitches)
    choices = tuple((tiling_of(kernel), spec_of(kernel).choice(None)) for kernel in kernels)
    return [kernels[index] for index in _shortlist(layer, device, sms, choices)]


@functools.lru_cache(maxsize=1024)
def _shortlist(layer: Problem, device: Device, sms: int, kernels: tuple[tuple[Tiling, Choice], ...]) -> tuple[int, ...]:
    def log_time(m: int, tiling: Tiling, choice: Choice) -> float:
        workers = cost.likely_workers(sms, tiling, device)
        return math.log(cost.best_strategy(layer._replace(m=m), tiling, device, workers, choice)[0])

    table = [[log_time(m, *kernel) for m in _ROWS] for kernel in kernels]
    best, chosen = [math.inf] * len(_ROWS), list[int]()
    for _ in range(PER_LAYER):
        index = min(range(len(table)), key=lambda index: sum(map(min, best, table[index])))
        if index in chosen:
            break
        chosen.append(index)
        best = list(map(min, best, table[index]))
    return tuple(chosen)


def kernel_name(model: type[SkeletonConfig], types: Types, arch: str, *choices: str) -> str:
    """Reads well in a profiler. The epilogue, which could be long, appears as a hash."""
    words = [model.PREFIX, types.format.name, *choices]
    words += [f"to_{types.out}"] if types.out != types.format.default_out else []
    words += [formula_tag(types.epilogue, dict(types.operands + types.outputs))] if types.epilogue != "acc" else []
    return "_".join(filter(None, [*words, arch_tag(arch)]))
