"""The arguments of a kernel on the GEMM skeleton, and how they are worked out."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ..core.archs import PORTABLE_SKELETON
from ..core.manifest import Kernel
from ..epilogue import Epilogue
from ..helpers import repack
from ..planning.arguments import (
    Bytes,
    Counters,
    Elements,
    Float32,
    Floats,
    HostScalar,
    Int32,
    Int64,
    Mapped,
    Named,
    OutputElements,
    TensorMap,
    Values,
    named,
)
from ..planning.call import Operands
from ..planning.planner import Outcome, Planner
from ..planning.select import Selection
from ..planning.tuning import Win
from ..planning.views import View
from ..tracing import opaque
from . import cost
from .choose import batched, merges, usable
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


class OutputMap(NamedTuple):
    d: TensorMap


class Output(NamedTuple):
    d_mapped: Int32  # whether TMA can store it
    d_data: OutputElements
    d_stride: Int64
    d_batch_stride: Int64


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


class ScalarOperand(NamedTuple):
    value: Annotated[Float32, Named("x_{}")]


class OperandData(NamedTuple):
    data: Annotated[Elements, Named("x_{}")]


class OperandStride(NamedTuple):
    """Along a vector, or between the rows of a matrix."""

    stride: Annotated[Int64, Named("stride_{}")]


class OperandBatches(NamedTuple):
    batch_stride: Annotated[Int64, Named("batch_stride_{}")]


@dataclass(frozen=True)
class Product:
    """A dense product. Every view has the same batch axes, with stride 0 where it repeats."""

    a: View  # [..., M, K]
    b: tuple[View, ...]  # [..., N, K]; the gate and up halves if the epilogue is gated
    out: View  # [..., M, N]
    formula: Epilogue
    operands: Operands  # vectors and matrices are [..., M, N]


def launch(
    planner: Planner, product: Product, problem: Problem, selection: Selection, asked: Choice | None, own: Values
) -> Outcome:
    """`own` has the values that only the operation's mainloop takes. They may stand in for those of A or of B."""
    kernel, out = selection.kernel, product.out
    spec, tiling = spec_of(kernel), tiling_of(kernel)
    choice = _choice(kernel, asked, selection.win)
    us, schedule = cost.best_schedule(problem, tiling, planner.device, workers_of(planner, kernel), choice)
    values = own | named(Sizes(problem.m, problem.n, problem.k))
    for group in (Raster, Depth, Sharing):
        values |= named(group._make(getattr(schedule, name) for name in group._fields))
    values |= scratch(planner, tiling, schedule.shared_tiles, schedule.slots)

    direct = merges(out) and (out.shape[-1] == 1 or out.strides[-1] == 1)
    values |= output(staged := out if direct else repack.packed_like(planner, out))
    if "a" not in own:
        values |= matrix(planner, kernel, "a", product.a, k_major=spec.layout["a"] == "row")
    for prefix, part in zip(B_PARTS, product.b, strict=False):
        if prefix not in own:
            values |= matrix(planner, kernel, prefix, part, k_major=spec.layout["b"] == "col")
    for name, kind in product.formula.operands:
        values |= operand(planner, name, kind, product.operands[name])

    blocks = schedule.workers * kernel.launch.cluster
    planner.launch(kernel, blocks, values)
    if not direct:
        repack.copy(planner, staged, out)
    return Outcome(kernel, blocks, us, schedule, selection.sizes)


def workers_of(planner: Planner, kernel: Kernel) -> int:
    """The clusters that run at once."""
    tiling = tiling_of(kernel)
    if kernel.skeleton == PORTABLE_SKELETON:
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
    view = batched(view if usable(view) else repack.packed_copy(planner, view))
    if kernel.skeleton == PORTABLE_SKELETON:
        return named(StridedMatrix.of(view), prefix)
    if not k_major:
        return named(MappedMatrix(Mapped(view), None, view.strides[0] != 0), prefix)
    inner, outer, _ = kernel.box(prefix, 3)
    edge = Mapped(view, (inner, extent % outer, 1), used=extent % outer != 0)
    return named(MappedMatrix(Mapped(view, used=extent >= outer), edge, view.strides[0] != 0), prefix)


def output(out: View) -> Values:
    target = batched(out)
    # TMA clips a row's last store to whole 16-byte units.
    mapped = target.addressable() and bool(target.shape[2] * target.size % 16 == 0)
    described = Output(mapped, target, target.strides[1], target.strides[0])
    return named(OutputMap(Mapped(target) if mapped else None)) | named(described)


def operand(planner: Planner, name: str, kind: str, value: View | HostScalar) -> Values:
    """One of the epilogue's, which has the output's axes unless it is a scalar."""
    if isinstance(value, HostScalar):
        return named(ScalarOperand(value), name)
    if kind == "device_scalar":
        return named(OperandData(value), name)
    if kind == "element":  # read in aligned pairs, none of which may run over the end of a row
        fits = merges(value) and value.aligned(2 * value.size) and value.shape[-1] % 2 == 0
    else:
        value = value.narrowed(-2, 0, 1) if kind == "column" else value.narrowed(-1, 0, 1).transposed()
        fits = merges(value)
    view = batched(value if fits else repack.packed_copy(planner, value))
    groups = (
        OperandData(view),
        OperandStride(view.strides[1 if kind == "element" else 2]),
        OperandBatches(view.strides[0]),
    )
    return {key: x for group in groups for key, x in named(group, name).items()}


def allow_in_place(planner: Planner, formula: Epilogue, operands: Operands, out: View) -> None:
    """The output may be the very same view as an `[m, n]` operand. `operands` have been given the output's axes."""
    for name, kind in formula.operands:
        view = operands[name]
        if kind == "element" and isinstance(view, View) and (view.size, view.strides) == (out.size, out.strides):
            planner.in_place.append(name)


@opaque
def _choice(kernel: Kernel, asked: Choice | None, win: Win | None) -> Choice:
    tuned = choice_of(win.schedule, win.splits) if win and (win.schedule or win.splits) else None
    return spec_of(kernel).choice(asked or tuned)
