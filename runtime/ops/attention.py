"""Plans attention: checks the call, chooses a kernel, and lays its arguments out."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .. import cost
from ..core import manifest
from ..core.errors import ArgumentError, ArgumentTypeError, no_kernel
from ..core.manifest import Kernel
from ..dtypes import ALL_DTYPES
from ..epilogue import SCORE, SEQUENCE_ARRAYS, Epilogue
from ..planning import tensormap
from ..planning.launch import Launch, Value
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.views import ALIGNMENT, View, dense_strides
from . import repack
from .attention_arguments import Arguments, scale_of, window_of
from .attention_schedule import UNBOUNDED, Division, Problem, divide
from .gemm_launch import boxes_of
from .operands import Operands, read_formula

ARRAYS = ("q", "k", "v")
OUTPUTS = ("out", "lse")
REPACK_ADVICE = "Give it contiguous rows that start on 16 bytes."
DTYPES = ALL_DTYPES

_TMA_TARGET_ALIGNMENT = 128


@dataclass(frozen=True)
class Spec:
    """An attention kernel in the manifest, by the keys of the config."""

    dtype: str
    head_dim: int
    head_dim_v: int
    layout: dict[str, Literal["row", "col"]]
    tile: tuple[int, int]
    warps: tuple[int, int]
    stages: int
    causal: Literal[False, True, "top_left"]
    score: str
    operands: dict[str, str]
    shapes: tuple[dict[str, int], ...]


@dataclass(frozen=True)
class AttentionRequest:
    arch: str
    dtype: str
    head_dim: int
    head_dim_v: int
    layout: dict[str, str]
    score: str
    operands: dict[str, str]
    op: str = "attention"

    def config(self) -> dict[str, object]:
        return {
            "name": f"attention_{self.dtype}_d{self.head_dim}",
            "op": "attention",
            "dtype": self.dtype,
            "head_dim": self.head_dim,
            "head_dim_v": self.head_dim_v * (self.head_dim_v != self.head_dim),
            "layout": self.layout["v"] == "col" and self.layout,
            "score": self.score * (self.score != "s"),
            "operands": self.operands,
        }


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    known = spec.layout.keys() == {"v"} and {spec.dtype, *spec.operands.values()} <= DTYPES.keys()
    if not known or min(*spec.tile, *spec.warps, spec.head_dim, spec.head_dim_v) < 1:
        raise manifest.damaged(kernel)
    return spec


def plan(
    planner: Planner,
    names: Sequence[str],
    name: str | None,
    layout: object,
    out_layout: object,
    causal: object,
    scale: object,
    window: object,
    source: object,
    return_lse: object,
) -> tuple[Report, Sequence[View]]:
    operands = dict(zip(names, planner.inputs[3:], strict=True))
    sequences = {key: operands.pop(key) for key in SEQUENCE_ARRAYS if key in operands}
    arguments = Arguments.of(planner, sequences, layout, out_layout, return_lse)
    named = [spec_of(kernel) for kernel in planner.offer(AnyKernel("attention", planner.device.arch))] if name else []
    formula = read_formula(SCORE, named[0].score if named and source is None else source, operands)
    if causal is None:
        causal = named[0].causal if len({spec.causal for spec in named}) == 1 else False
    problem = arguments.problem(window_of(causal, window))
    values = {"scale": scale_of(scale, arguments.q.shape[3]), **_operand_values(arguments, formula, operands)}

    q, v = arguments.q, arguments.v
    by_columns = arguments.keys_may_be_columns and not _usable(v) and v.strides[2] == 1
    request = AttentionRequest(
        planner.device.arch,
        q.dtype,
        q.shape[3],
        v.shape[3],
        {"v": "col" if by_columns else "row"},
        formula.text,
        {key: view.dtype for key, view in operands.items() if isinstance(view, View)},
    )
    kernels = [kernel for kernel in planner.offer(request) if not _mismatch(spec_of(kernel), request, arguments)]
    if not kernels:
        if not name:
            raise no_kernel(request.config())
        reasons = [_mismatch(spec, request, arguments) for spec in sorted(named, key=lambda x: x.dtype != q.dtype)]
        raise (ArgumentTypeError if "dtype" in reasons[0] else ArgumentError)(f"kernel '{name}' {reasons[0]}.")
    if not arguments.out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()

    alike = [kernel for kernel in kernels if spec_of(kernel).layout == request.layout]
    if won := planner.tuned(alike, *q.shape[:3], arguments.keys, problem.group, 1 + bool(causal)):
        kernels = [won[0]]
    time, division, kernel = _choose(planner, arguments, problem, kernels, causal)
    _launch(planner, arguments, kernel, division, {**values, **problem.window._asdict(), "group": problem.group})
    return planner.report(kernel, division.kind, division.workers, time), ()


def _usable(view: View) -> bool:
    return not view.elements or tensormap.addressable(view)


def _mismatch(spec: Spec, request: AttentionRequest, arguments: Arguments) -> str:
    """Why a kernel cannot serve a call, or nothing."""
    for key in ("dtype", "head_dim", "head_dim_v", "score"):
        if getattr(spec, key) != getattr(request, key):
            return f"has {key} {getattr(spec, key)!r}, not {getattr(request, key)!r}"
    for key, dtype in request.operands.items():
        if spec.operands.get(key) != dtype:
            return f"takes {key} with dtype {spec.operands.get(key)}, not {dtype}"
    if spec.layout["v"] == "col" and not arguments.keys_may_be_columns:
        return "reads V column-major, which page_table and cu_seqlens_k do not allow"
    return ""


def _oriented(arguments: Arguments, spec: Spec) -> View:
    return arguments.v if spec.layout["v"] == "row" else arguments.v.transposed()


def _choose(
    planner: Planner, arguments: Arguments, problem: Problem, kernels: Sequence[Kernel], causal: object
) -> tuple[float, Division, Kernel]:
    def rank(kernel: Kernel) -> tuple[bool, float, bool, Division, Kernel]:
        spec, packs = spec_of(kernel), arguments.q.strides[1] != 0
        time, division = divide(problem, spec.tile, kernel.launch.resident, planner.device, planner.sms, packs)
        v = _oriented(arguments, spec)
        copied = 0 if _usable(v) else v.elements * v.size
        time += cost.copy_us(copied, planner.device)
        return planner.avoid_repacks and copied > 0, time, spec.causal != causal, division, kernel

    _, time, _, division, kernel = min(map(rank, kernels), key=lambda ranked: ranked[:3])
    return time, division, kernel


def _launch(planner: Planner, arguments: Arguments, kernel: Kernel, work: Division, values: dict[str, Value]) -> None:
    spec, (batches, _, queries, _) = spec_of(kernel), arguments.q.shape
    values |= work._asdict() | {"batches": batches, "queries": queries, "keys": arguments.keys}
    values["pack_reciprocal"] = -(-(2**16) // work.pack)
    values["query_rows"] = values["slot_rows"] = rows = work.pack * min(work.tile_queries, queries)
    boxes = _add_inputs(planner, arguments, kernel, (work.pack, rows // work.pack), values)

    for key in SEQUENCE_ARRAYS:  # the kernel reads the low words of int64
        values[key] = view = arguments.sequences.get(key)
        values[f"{key}_stride"] = view.strides[-1] * view.size // 4 if view else 0
    table = arguments.sequences.get("page_table")
    values["page_table_batch_stride"] = table.strides[0] * table.size // 4 if table else 0

    words = {"tickets": 2 * work.draws_tickets, "counters": 2 * work.slots * math.prod(spec.warps)}
    words |= {"partial_sums": work.slots * rows, "partials": work.slots * rows * spec.head_dim_v}
    values |= {key: planner.scratch(key, (count,), (1,), "fp32") if count else None for key, count in words.items()}

    out = target = arguments.out
    if not out.aligned(ALIGNMENT):  # of a packed batch, the rows that belong to no sequence must survive
        packed = "cu_seqlens_q" in arguments.sequences
        out = out.narrowed(0, 0, 1) if packed else out
        target = repack.packed_copy(planner, out) if packed else repack.packed_like(planner, out)
    for key, view in (("out", target), ("lse", arguments.lse)):
        values[key] = view
        for axis, word in enumerate(("batch", "head", "query")):
            values[f"{key}_{word}_stride"] = view.strides[axis] if view else 0
    planner.launches.append(Launch(kernel, work.workers, values, boxes))
    if target is not out:
        repack.copy(planner, target, out)


def _add_inputs(
    planner: Planner, arguments: Arguments, kernel: Kernel, query_box: tuple[int, int], values: dict[str, Value]
) -> dict[str, tuple[int, ...]]:
    """Adds where Q, K and V are, and returns the boxes of any tensor maps."""
    spec, paged = spec_of(kernel), "page_table" in arguments.sequences
    page, views = arguments.k.shape[2] if paged else UNBOUNDED, {}
    values |= {"page_size": page, "pages": arguments.k.shape[0]}
    for key, view in zip(ARRAYS, (arguments.q, arguments.k, _oriented(arguments, spec)), strict=True):
        if not view.elements:  # every load is out of bounds, so any aligned address will do
            view = planner.scratch(key, (1, 1, 1, 8), dense_strides((1, 1, 1, 8)), view.dtype)
        elif not _usable(view):
            view = repack.packed_copy(planner, view if view.strides[0] else view.narrowed(0, 0, 1))
        values[f"{key}_data"] = views[key] = view
        values |= {f"{key}_{axis}_stride": x for axis, x in zip(("batch", "head", "row"), view.strides, strict=False)}
    if not (boxes := boxes_of(kernel)):
        return boxes

    values["run"] = run = math.gcd(page, spec.tile[1]) if paged else boxes["k_run"][1]
    if any(run * boxes[key][0] * arguments.k.size % _TMA_TARGET_ALIGNMENT for key in "kv"):
        raise ArgumentError(f"a page has {page} keys, and must have an even number at this head size.")
    for key, view in views.items():
        values |= {f"{key}_by_batch": int(view.strides[0] != 0), f"{key}_by_head": int(view.strides[1] != 0)}
        if key == "q":
            values[key], boxes[key] = view.permuted(0, 2, 1, 3), (boxes[key][0], *query_box, 1)
        else:
            values[key], values[f"{key}_run"] = None if paged else view, view
            boxes[f"{key}_run"] = (boxes[key][0], run, 1, 1)
    return boxes


def _operand_values(arguments: Arguments, formula: Epilogue, operands: Operands) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, kind in formula.operands:
        values[f"x_{name}"] = operand = operands[name]
        if isinstance(operand, View) and kind != "device_scalar":
            strides = arguments.operand_strides(formula, name, operand)
            values[f"j_bytes_{name}"] = step = strides.pop("j") * operand.size
            if abs(step) >= 2**31:
                raise ArgumentError(f"{name} has a stride of {step:,} bytes along j, and the limit is 2^31.")
            values |= {f"{axis}_stride_{name}": stride for axis, stride in strides.items()}
    return values
