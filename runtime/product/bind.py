"""The arguments of a kernel on the GEMM skeleton, and how they are worked out."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ..core.archs import HOPPER_SKELETON
from ..core.manifest import Kernel
from ..epilogue import Epilogue
from ..helpers import repack
from ..planning.arguments import Bytes, Counters, Floats, Int32, Int64, Mapped, Named, TensorMap, Values, named
from ..planning.call import Operands
from ..planning.planner import Outcome, Planner
from ..planning.select import Selection
from ..planning.tuning import Win
from ..planning.views import ALIGNMENT, View
from ..tracing import opaque
from . import cost
from .addends import Addend, bind_addends
from .choose import batched, merges, reads_any_strides, usable
from .outputs import Outputs
from .ports import Targets, operands_of
from .reductions import Reductions
from .scales import Blocks, bind_scales
from .schedule import Choice, Problem, Tiling, choice_of
from .spec import spec_of, tiling_of

MAX_EXTENT = 2**31 - 2**16  # coordinates are 32-bit, and a cluster's tile may hang over the edge
B_PARTS = ("b", "b_up")  # the prefixes of B, or of its gate and up halves


class MappedMatrix(NamedTuple):
    """A or B, where TMA loads it."""

    map: Annotated[TensorMap, Named("{}")]
    edge: TensorMap  # its box ends with the matrix
    batched: Int32


class StridedMatrix(NamedTuple):
    """A or B, where threads copy it. The strides are in bytes."""

    data: Bytes
    stride: Int64
    batch_stride: Int64

    @staticmethod
    def of(view: View) -> "StridedMatrix":
        """For `[batch, rows, columns]`."""
        return StridedMatrix(view, view.strides[1] * view.size, view.strides[0] * view.size)


class AlongK(NamedTuple):
    """More of a `StridedMatrix`, for a kernel that takes any strides."""

    k_stride: Int64
    vector_k: Int32  # how much of K can be loaded 16 bytes at a time


class Sizes(NamedTuple):
    m: Int32
    n: Int32  # of the output
    k: Int32


class Raster(NamedTuple):
    """This group and the next two are the fields of a `Schedule`."""

    tiles_m: Int32
    tiles_n: Int32
    batches: Int32
    band: Int32
    along_n: Int32


class Depth(NamedTuple):
    k_tiles: Int32


class Sharing(NamedTuple):
    whole_tiles: Int32
    splits: Int32
    head: Int32
    tail_workers: Int32
    finishers: Int32


class Scratch(NamedTuple):
    counters: Counters
    partials: Floats


@dataclass(frozen=True)
class Product:
    """A dense product. Every view has the same batch axes, with stride 0 where it repeats."""

    a: View  # [..., M, K]
    b: tuple[View, ...]  # [..., N, K], or its gate and up halves
    outputs: Outputs
    formula: Epilogue
    operands: Operands  # vectors and matrices are [..., M, N]
    groups: int = 1  # of a convolution. They are the batches of A and B, and lie side by side in the outputs.
    scales: tuple[Blocks | None, ...] = (None, None)  # of A and of B
    addends: tuple[Addend, ...] = ()


def launch(
    planner: Planner, product: Product, problem: Problem, selection: Selection, asked: Choice | None, own: Values
) -> Outcome:
    """`own` has the values that only the operation's mainloop takes. They may stand in for those of A or of B."""
    kernel, formula = selection.kernel, product.formula
    spec, tiling = spec_of(kernel), tiling_of(kernel)
    choice = _choice(kernel, asked, selection.win)
    us, schedule = cost.best_schedule(problem, tiling, planner.device, workers_of(planner, kernel), choice)
    values = own | named(Sizes(problem.m, problem.n, problem.k))
    for group in (Raster, Depth, Sharing):
        values |= named(group._make(getattr(schedule, name) for name in group._fields))
    values |= scratch(planner, tiling, schedule.shared_tiles, schedule.slots)

    reductions = Reductions(planner, formula, targets := Targets(planner, formula, product.outputs, product.groups))
    values |= targets.values() | reductions.values(kernel, (problem.batch, problem.m, problem.n), (schedule, tiling))
    if "a" not in own:
        values |= matrix(planner, kernel, "a", product.a, k_major=spec.layout["a"] == "row")
    for prefix, part in zip(B_PARTS, product.b, strict=False):
        if prefix not in own:
            values |= matrix(planner, kernel, prefix, part, k_major=spec.layout["b"] == "col")
    values |= operands_of(planner, formula, product.operands, product.outputs)
    values |= bind_scales(planner, product.scales, problem.k) | bind_addends(planner, product.addends, formula)

    blocks = schedule.workers * kernel.launch.cluster
    planner.launch(kernel, blocks, values)
    reductions.finish()
    targets.copy_out()
    return Outcome(kernel, blocks, us, schedule, selection.sizes)


def workers_of(planner: Planner, kernel: Kernel) -> int:
    """The clusters that run at once."""
    tiling = tiling_of(kernel)
    if kernel.skeleton != HOPPER_SKELETON:
        return cost.likely_workers(planner.sms, tiling, planner.device)
    most = planner.max_clusters(kernel) or cost.likely_workers(planner.device.sms, tiling, planner.device)
    return max(1, min(planner.sms // kernel.launch.cluster, most))


def scratch(planner: Planner, tiling: Tiling, shared_tiles: int, slots: int) -> Values:
    counters, partials = tiling.scratch_words(shared_tiles, slots)
    return named(Scratch(planner.words("counters", counters), planner.words("partials", partials)))


def matrix(planner: Planner, kernel: Kernel, prefix: str, view: View, k_major: bool) -> Values:
    """A or a part of B, given as `[..., M or N, K]`. It is copied first if the kernel cannot take it as it is."""
    extent = view.shape[-2]
    view = view if k_major else view.transposed()
    if not view.elements:  # every load is out of bounds, so any aligned address will do
        view = planner.scratch(prefix, (1, 1, 1), (0, 0, 0), view.dtype)
    if reads_any_strides(kernel):
        view = batched(view if merges(view) else repack.packed_copy(planner, view))
        vector_k = view.shape[2] // 8 * 8 if view.aligned(ALIGNMENT) else 0
        return named(StridedMatrix.of(view), prefix) | named(AlongK(view.strides[2] * view.size, vector_k), prefix)
    view = batched(view if usable(view) else repack.packed_copy(planner, view))
    if kernel.skeleton != HOPPER_SKELETON:
        return named(StridedMatrix.of(view), prefix)
    if not k_major:
        return named(MappedMatrix(Mapped(view), None, view.strides[0] != 0), prefix)
    inner, outer, _ = kernel.box(prefix, 3)
    edge = Mapped(view, (inner, extent % outer, 1), used=extent % outer != 0)
    return named(MappedMatrix(Mapped(view, used=extent >= outer), edge, view.strides[0] != 0), prefix)


@opaque
def _choice(kernel: Kernel, asked: Choice | None, win: Win | None) -> Choice:
    tuned = choice_of(win.schedule, win.splits) if win and (win.schedule or win.splits) else None
    return spec_of(kernel).choice(asked or tuned)
