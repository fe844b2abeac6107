"""A product whose rows fall into groups, each with its own weights: chooses its kernel, routes it and launches it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import cost
from ..core.errors import ArgumentError, ArgumentTypeError, no_kernel
from ..core.manifest import Kernel
from ..epilogue import GROUPED, INDICES, Epilogue
from ..planning.launch import HostScalar, Launch, Value
from ..planning.plan import AnyKernel, Planner, Report
from ..planning.views import View, broadcasts_to
from ..schedule import Choice, Problem, data_parallel
from . import gemm_launch, repack
from .gemm_launch import usable
from .gemm_spec import Types, spec_of
from .operands import Operands, read_formula
from .weights import Quantized

MAX_GROUPS = 4095
MAX_ROWS = 2**30
REPACK_ADVICE = "Give it rows that start on 16 bytes, or add a kernel for this layout."

_ENTRY_WORDS = 4


@dataclass(frozen=True)
class GroupedRequest(Types):
    op: str
    arch: str
    sms: int
    layout: dict[str, str]

    def config(self) -> dict[str, object]:
        return {"name": f"{self.op}_{self.dtype['a']}", "op": self.op, **self.keys(), "layout": self.layout}


class Table(NamedTuple):
    bands: View
    entries: View


@dataclass(frozen=True)
class Product:
    """What is known before the rows are routed."""

    kernel: Kernel
    time: float
    rows: int
    w: View  # [E, K, N]
    formula: Epilogue
    types: Types
    quantized: Quantized | None

    @staticmethod
    def of(
        planner: Planner,
        op: str,
        name: str | None,
        rows: int,
        x: View,
        w: View,
        options: Sequence[object],
        operands: dict[str, View | HostScalar],
    ) -> "Product":
        """`options` are the epilogue, the output's dtype, the precision and the layout of a quantized `w`."""
        source, out_dtype, precision, packing = options
        w, quantized = Quantized.take(w, packing, operands)
        if len(w.shape) != 3 or not 1 <= w.shape[0] <= MAX_GROUPS:
            raise ArgumentError(
                f"{w.name} has shape {list(w.shape)}, and must be [E, K, N] with E from 1 to {MAX_GROUPS:,}."
            )
        if x.shape[-1] != w.shape[1]:
            hint = " For weights stored as [E, N, K], pass their transpose." * (x.shape[-1] == w.shape[2])
            raise ArgumentError(
                f"{x.name} is {list(x.shape)} and {w.name} is {list(w.shape)}, so they disagree about K.{hint}"
            )
        if max(rows, *w.shape) > MAX_ROWS:
            raise ArgumentError(f"the rows, K and N must each number at most {MAX_ROWS:,}.")
        named = [spec_of(kernel) for kernel in planner.offer(AnyKernel(op, planner.device.arch))] if name else []
        formula = read_formula(GROUPED, named[0].epilogue if named and source is None else source, operands)
        if formula.gated and w.shape[2] % 2:
            raise ArgumentError(f"{w.name} has {w.shape[2]} columns, which 'gate' and 'up' cannot halve.")
        types = Types.of(planner, (x, w), precision, out_dtype, formula, operands, named, quantized)
        w = w.broadcast(w.shape)
        layout = {"b": gemm_launch.layout_of(w.transposed(), "col", "row")}
        request = GroupedRequest(**types.fields(), op=op, arch=planner.device.arch, sms=planner.sms, layout=layout)
        kernels = [kernel for kernel in planner.offer(request) if types.served_by(spec_of(kernel))]
        if not kernels:
            raise types.refusal(name, named) if name else no_kernel(request.config())

        def rank(kernel: Kernel) -> tuple[int, bool, float]:
            ranks = [
                (share, *gemm_launch.rank(planner, kernel, x, _choice(planner, kernel, x)))
                for share, x in _likely(rows, w, formula, types, op != "grouped_gemm")
            ]
            copied = sum(x.elements * x.size for x in _parts(w, formula, kernel) if not usable(x))
            time = sum(share * time for share, _, time in ranks) + cost.copy_us(copied, planner.device)
            return ranks[0][1], planner.avoid_repacks and copied > 0, time

        if won := planner.tuned([x for x in kernels if spec_of(x).layout["b"] == layout["b"]], rows, *w.shape):
            kernels = [won[0]]
        (*_, time), kernel = min(((rank(kernel), kernel) for kernel in kernels), key=lambda pair: pair[0])
        return Product(kernel, time, rows, w, formula, types, quantized)

    @property
    def columns(self) -> int:
        """Of the output."""
        return self.w.shape[2] // (1 + self.formula.gated)

    @property
    def height(self) -> int:
        spec = spec_of(self.kernel)
        return spec.tile[0] * spec.cluster[0]

    @property
    def most_entries(self) -> int:
        """Each group may end in a short tile, and so may the rows that belong to none."""
        return self.rows // self.height + min(self.w.shape[0] + 1, self.rows)

    def spread(self, name: str, operand: View, shape: tuple[int, ...]) -> View:
        """An operand as `[E, 1, N]`, or else with the output's `shape`."""
        kind, groups = dict(self.formula.operands)[name], self.w.shape[0]
        wanted = {"column": shape[-1:], "row": shape[:-1], "element": shape, "group": (groups,)}.get(
            kind, (groups, shape[-1])
        )
        if not (broadcasts_to(operand.shape, wanted) if kind in ("row", "element") else operand.shape == wanted):
            raise ArgumentError(
                f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}."
            )
        strides = operand.broadcast(wanted).strides
        if kind in ("row", "element"):
            return operand._replace(shape=shape, strides=(*strides, 0)[: len(shape)])
        by_group, by_column = strides[0] * (kind != "column"), strides[-1] * (kind != "group")
        return operand._replace(shape=(groups, 1, shape[-1]), strides=(by_group, 0, by_column))

    def launch(
        self, planner: Planner, table: Table, x: View, out: View, operands: Operands, routing: dict[str, Value]
    ) -> Report:
        """`operands` have been spread. `routing` has what is not in order: `sources` and its counts, and `targets`."""
        spec, depth = spec_of(self.kernel), self.w.shape[1]
        tiles_n = -(-self.w.shape[2] // (spec.tile[1] * spec.cluster[1]))
        if self.most_entries * tiles_n >= 2**30:
            raise ArgumentError("the output has too many tiles; the limit is 2^30.")
        values: dict[str, Value] = {"sources": None, "targets": None, "picks": 1, "repeats": 1, **routing}
        values |= {"m": self.rows, "n": self.columns, "k": depth, "k_tiles": -(-depth // spec.tile[2]) or 1}
        values |= {"table": table.bands, "entries": table.entries, "height": self.height, "tiles_n": tiles_n}

        x = repack.as_rows(planner, x)
        if self.quantized and self.quantized.order:
            x = self.quantized.reordered(planner, x, self.rows, values)
            values["sources"] = None
        x = x if usable(x) else repack.packed_copy(planner, x)
        x = x if depth else planner.scratch("x", (1, 1), (0, 0), x.dtype)
        x = x.broadcast((1, *x.shape))
        values |= {"a": None if values["sources"] else x, "a_edge": None, "a_batched": 0}
        values |= gemm_launch.address_values("a", x)
        boxes = gemm_launch.boxes_of(self.kernel)
        if self.quantized:
            values |= self.quantized.values(planner, self.formula.gated)
        for key, part in zip(("b", "b_up"), _parts(self.w, self.formula, self.kernel), strict=False):
            if key not in values:
                values |= gemm_launch.matrix_values(planner, key, part, spec.layout["b"] == "col", boxes)
        for key, kind in self.formula.operands:
            operand = operands[key]
            if isinstance(operand, View) and kind in ("row", "element"):
                operand = repack.as_rows(planner, operand, contiguous=kind == "element")
            values |= gemm_launch.operand_values(planner, key, "column" if "group" in kind else kind, operand)

        staged = out if repack.is_rows(out, contiguous=True) else repack.packed_like(planner, out)
        values |= gemm_launch.output_values(repack.as_rows(planner, staged))
        workers = gemm_launch.workers_of(planner, self.kernel)
        values |= self._cutting(planner, workers, tiles_n, bool(routing.get("sources") or routing.get("targets")))
        planner.launches.append(Launch(self.kernel, workers * self.kernel.launch.cluster, values, boxes))
        if staged is not out:
            repack.copy(planner, staged, out)
        return planner.report(self.kernel, "grouped", workers * self.kernel.launch.cluster, self.time)

    def _cutting(self, planner: Planner, workers: int, tiles_n: int, is_sorted: bool) -> dict[str, Value]:
        """How finely the device may cut tiles along K, and scratch for a part from each worker."""
        spec = spec_of(self.kernel)
        problem = Problem(spec.tile[0], spec.tile[1], self.w.shape[1], 1, self.types.out_bytes)
        most = cost.most_splits(problem, spec.tiling, planner.device)
        if spec.schedule == "data_parallel" or (is_sorted and 2 * -(-self.rows // self.height) * tiles_n > workers):
            most = 1
        values: dict[str, Value] = {"workers": workers, "most_splits": most, "sorted": int(is_sorted)}
        parts = min(workers, most * self.most_entries * tiles_n) * (most > 1)
        return values | gemm_launch.scratch_values(planner, spec.tiling.scratch_bytes(parts, parts))


def arrays(planner: Planner, names: Sequence[str], indices: str) -> list[View]:
    views = []
    for name, value in zip(names, planner.inputs, strict=False):
        if isinstance(value, HostScalar):
            raise ArgumentTypeError(f"{name} must be an array, not a number.")
        if name == indices and value.dtype not in ("int32", "int64"):
            raise ArgumentTypeError(f"{name} must be int32 or int64, not {value.dtype}.")
        views.append(value)
    return views


def route(
    planner: Planner, indices: View, repeats: int | None, products: Sequence[Product]
) -> tuple[View | None, list[Table]]:
    """`indices` are experts, each for `repeats` rows, and the result has the rows in their order. Or they are ends."""
    rows, groups = products[0].rows, products[0].w.shape[0]
    order = None if repeats is None else planner.scratch("order", (rows,), (1,), "int32")
    columns, step = (indices.shape[1], indices.strides[1]) if len(indices.shape) > 1 else (1, 0)
    values: dict[str, Value] = {"indices": indices, "wide": int(indices.size == 8), "columns": columns}
    values |= {"row_stride": indices.strides[0], "column_stride": step, "rows": rows, "repeats": repeats or 1}
    values |= {"groups": groups, "order": order, "table1": None, "entries1": None, "height1": 0}
    tables = []
    for index, product in enumerate(products):
        sizes = (_ENTRY_WORDS * product.most_entries, 1)
        tables.append(table := Table(*(planner.scratch("table", (size,), (1,), "int32") for size in sizes)))
        values |= {f"table{index}": table.bands, f"entries{index}": table.entries, f"height{index}": product.height}
    planner.launches.append(Launch(planner.offer(AnyKernel("route", planner.device.arch))[0], 1, values))
    return order, tables


def plan_one(
    planner: Planner,
    product: Product,
    x: View,
    indices: View,
    leading: tuple[int, ...],
    operands: Operands,
    counts: dict[str, int],
) -> tuple[Report, Sequence[View]]:
    """A whole call of one product, whose output has the `leading` axes. `counts` are given if `indices` are experts."""
    shape = (*leading, product.columns)
    out = planner.output(shape, product.types.dtype["out"]).broadcast(shape)
    kinds = dict(product.formula.operands)
    given = {key: x for key, x in operands.items() if isinstance(x, View) and kinds[key] != "device_scalar"}
    spread = {key: product.spread(key, view, shape) for key, view in given.items()}
    if not out.elements:
        return Report(None, None, 0, 0, (), 0.0), ()
    order, (table,) = route(planner, indices, counts.get("repeats"), [product])
    report = product.launch(
        planner, table, x, out, {**operands, **spread}, {"sources": order, "targets": order, **counts}
    )
    alike = [key for key, view in spread.items() if (view.strides, view.size) == (out.strides, out.size)]
    return report, [given[key] for key in alike if kinds[key] == "element"]


def _parts(w: View, formula: Epilogue, kernel: Kernel) -> list[View]:
    """B, or its gate and up halves, with the axis that the kernel reads contiguously last."""
    columns = w.shape[2] // (1 + formula.gated)
    parts = [w.narrowed(2, part * columns, columns) for part in range(1 + formula.gated)]
    return [part.transposed() for part in parts] if spec_of(kernel).layout["b"] == "col" else parts


def _choice(planner: Planner, kernel: Kernel, problem: Problem) -> Choice | None:
    """Sorted rows are cut along K only where all of them are."""
    spec = spec_of(kernel)
    workers = cost.likely_workers(planner.sms, spec.tiling, planner.device)
    whole = problem.gathered and 2 * data_parallel(problem, spec.tiling, workers).tiles > workers
    return ("data_parallel", None) if whole else None


def _likely(rows: int, w: View, formula: Epilogue, types: Types, gathered: bool) -> list[tuple[float, Problem]]:
    """The host does not know the groups' sizes. These shares of them mix balanced, random and skewed routings."""
    groups, depth, columns = w.shape
    busy = max(1, min(groups, rows))
    mean = rows / busy
    sizes = ((0.3, mean), (0.2, mean - mean**0.5), (0.2, mean + mean**0.5), (0.27, 0.55 * mean), (0.03, 5 * mean))
    pitch = math.gcd(*(stride * w.size for stride in w.strides[1:] if stride != 1))
    n, out_bytes = max(1, columns // (1 + formula.gated)), types.out_bytes
    problem = Problem.of(0, n, depth, busy, out_bytes, (depth * w.size, pitch, n * out_bytes))
    return [(share, problem._replace(m=max(1, round(size)), gathered=gathered, grouped=True)) for share, size in sizes]
