"""The kernels that the JIT chooses among for a product. Each costs a compile, so a layer is offered only a few."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from cutlass_codegen.runtime.core.archs import HOPPER, HOPPER_SKELETON
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.errors import DeviceError
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.choose import ProductRequest
from cutlass_codegen.runtime.product.invariance import UNCUT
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
_ROWS: tuple[int, ...] = (1, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1152)
_ROWS += (1280, 1408, 1664, 1792, 2048, 2304, 2688, 3136, 3584, 4096, 4608, 5504, 6656, 8192, 10240, 12544, 16384)
_ROWS += (32768, 65536, 262144)
_CLIFFS = 1.5  # the power of a loss, so that one large loss counts for more than several small ones

Designer = Callable[[Any, str], Design]


def candidates(
    model: type[SkeletonConfig],
    design: Designer,
    usual: Sequence[Choices],
    request: ProductRequest,
    arch: str,
    sms: int,
    flags: tuple[str, ...] = (),
) -> list[Design]:
    """The kernels that serve a request and pass the rules. `usual` is as `Target.pool` takes it.

    `flags` are keys of the operation's own, which are set in each.
    """
    types, layout = request.types, dict(request.layout)
    kind = _Kind(
        model, design, request.op, types, arch, flags + ("invariant",) * (request.invariant and types.reduces_rows)
    )
    b_layout, pool = target_for(arch).pool(types.format, layout.get("b", "col"), types.formula.b_parts, usual)
    orders = tuple((layout | {"b": b_layout} if layout else {}).items())
    pool = [*pool, *(x._replace(cluster_k=1) for x in pool if x.cluster_k > 1)] if request.invariant else pool
    designs = _legal(kind, orders, [x for x in pool if math.prod(x.cluster) * x.cluster_k <= sms])
    if not designs and arch == HOPPER and types.formula.span > 1:  # the portable tiles come in more widths
        return candidates(model, design, usual, request, arch.removesuffix("a"), sms, flags)
    # A kernel that shares no tiles has more registers in which to load its operands ahead.
    designs += _legal(kind, orders, [_unshared(x.kernel) for x in designs if _waits(x)])
    return designs + _legal(kind, (), target_for(arch, stages=0).pool(types.format, "col", 1, ())[1])


class _Kind(NamedTuple):
    """What all of a request's kernels have in common."""

    model: type[SkeletonConfig]
    design: Designer
    op: str
    types: Types
    arch: str
    flags: tuple[str, ...]


def _legal(kind: _Kind, layout: tuple[tuple[str, str], ...], pool: Sequence[Choices]) -> list[Design]:
    form = kind.types.format
    scaled = dict.fromkeys(
        x._replace(tile=(x.tile[0], width, x.tile[2] if form.quantized else tile_depth(form, x.tile[2])))
        for x in pool
        for width in widths_for(kind.types.formula, x.tile[1])
    )
    return [found for x in scaled if (found := _design(kind, layout, x))]


def _waits(design: Design) -> bool:
    spec = design.kernel.spec
    return "late_bytes" in spec and spec["schedule"] == "auto" and design.kernel.skeleton == HOPPER_SKELETON


def _unshared(kernel: Kernel) -> Choices:
    spec = spec_of(kernel)
    return Choices(spec.tile, spec.cluster, spec.pingpong, spec.stages, "data_parallel", cluster_k=spec.cluster_k)


@functools.lru_cache(maxsize=16384)
def _design(kind: _Kind, layout: tuple[tuple[str, str], ...], choices: Choices) -> Design | None:
    cluster = times(choices.cluster) + f"x{choices.cluster_k}" * (choices.cluster_k > 1)
    words = [*kind.flags, "".join(order for _, order in layout), times(choices.tile)]
    words += [f"c{cluster}"] * target_for(kind.arch, choices.stages).has_clusters
    words += [f"w{times(choices.warps)}"] * bool(choices.warps) + ["unstaged"] * (choices.stages == 0)
    words += ["pingpong"] * choices.pingpong + ["unshared"] * (choices.schedule != "auto")
    name = kernel_name(kind.model.prefix_for(kind.op), kind.types, kind.arch, *words)
    keys: dict[str, Any] = kind.types.keys() | choices._asdict() | dict.fromkeys(kind.flags, True)
    try:
        config = kind.model.model_construct(name=name, op=kind.op, arch=kind.arch, layout=dict(layout), **keys)
        return kind.design(config, name)
    except RuleError as error:
        if error.key == "arch":
            raise DeviceError(error.reason) from None
        return None


def shortlist(
    request: ProductRequest, kernels: Sequence[Kernel], problem: Problem, device: Device, sms: int, pixels: bool = False
) -> Sequence[Kernel]:
    """The kernels that together serve this problem's layer best. M plays no part in the choice.

    A's alignment may follow M, as that of a column-major A or of a prompt's last rows does. So B's stands in for it,
    unless A's rows are an image's `pixels`.
    """
    k, batch = (1 << round(math.log2(max(size, 1))) for size in (problem.k, problem.batch))
    # Where K is tokens or keys, it changes from call to call, and near sizes share their kernels. A weight's does not.
    if pixels or dict(request.layout) == {"a": "row", "b": "col"}:
        k = max(problem.k, 1)
    pitches = problem.alignments[0 if pixels else 1], problem.alignments[1], problem.n * problem.out_bytes
    layer = Problem.of(0, problem.n, k, batch, problem.out_bytes, pitches)
    choices = tuple(
        (tiling_of(kernel), spec_of(kernel).choice(UNCUT if request.invariant else None)) for kernel in kernels
    )
    return [kernels[index] for index in _shortlist(layer, device, sms, choices, pixels)]


@functools.lru_cache(maxsize=1024)
def _shortlist(
    layer: Problem, device: Device, sms: int, kernels: tuple[tuple[Tiling, Choice], ...], pixels: bool
) -> tuple[int, ...]:
    def log_time(m: int, tiling: Tiling, choice: Choice) -> float:
        workers = cost.likely_workers(sms, tiling, device)
        return math.log(cost.best_strategy(layer._replace(m=m), tiling, device, workers, choice)[0])

    # A weight is quantized for the sake of few rows. Otherwise, batches most often come in powers of two, and so do
    # the pixels of an image, unless they are that many times 7x7.
    quantized = kernels[0][0].format.quantized
    usual = {side**2 << shift for side in ((1, 7) if pixels else (1,)) for shift in range(20)}
    counts = [3 if (m <= 256 if quantized else m in usual) else 1 for m in _ROWS]
    logs = numpy.array([[log_time(m, *kernel) for m in _ROWS] for kernel in kernels])
    return _covering((logs - logs.min(0)) ** _CLIFFS * counts)


def _covering(losses: numpy.ndarray) -> tuple[int, ...]:
    """A few of its rows, so that each column has one near its least."""
    chosen = list[int]()
    # An early choice is a compromise, which the later ones may make needless. So each is made a second time.
    for _ in range(2 * PER_LAYER):
        chosen = chosen[1 - PER_LAYER :]
        others = losses[chosen].min(0, initial=math.inf)
        if (index := int(numpy.minimum(others, losses).sum(1).argmin())) not in chosen:
            chosen.append(index)
    return tuple(chosen)


def kernel_name(prefix: str, types: Types, arch: str, *choices: str) -> str:
    """Reads well in a profiler. The epilogue, which could be long, appears as a hash."""
    words = [prefix, types.format.name, *choices]
    words += [f"to_{types.out}"] if types.out != types.format.default_out else []
    words += [f"plus_{dtype}" for dtype in types.addends]
    words += [formula_tag(types.epilogue, dict(types.operands + types.outputs))] if types.epilogue != "acc" else []
    return "_".join(filter(None, [*words, arch_tag(arch)]))
