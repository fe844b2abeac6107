"""What a GEMM kernel's numbers come to, and which SM does which part of a problem."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.schedule import Problem, Schedule
from cutlass_codegen.runtime.product.spec import spec_of, tiling_for, types_of

from ..errors import UsageError
from ..language.ports import ports_of
from ..render import Design
from ..targets.product import Box, Geometry

MAX_PIECES = 100_000


class Piece(NamedTuple):
    """A range of iterations along K, of the cluster's tile at (m, n)."""

    m: int
    n: int
    batch: int
    k_begin: int
    k_end: int


def pieces(schedule: Schedule, worker: int) -> Iterator[Piece]:
    """One worker's work, in order. No C++ compiler need be at hand, so this follows `scheduler.hpp`."""
    whole, shared, splits, head = schedule.whole_tiles, schedule.shared_tiles, schedule.splits, schedule.head
    for item in range(worker, whole + shared * splits, schedule.workers):
        if item < whole:
            yield Piece(*_position(schedule, item), 0, schedule.k_tiles)
        else:
            back, tile = divmod(item - whole, shared)
            yield Piece(*_position(schedule, whole + tile), *_share(head, splits, splits - 1 - back))
    if 0 <= (index := worker - shared * splits) < schedule.tail_workers:
        tail = schedule.k_tiles - head
        first, last = _share(shared * tail, schedule.tail_workers, index)
        for tile in range(first // tail, ceil_div(last, tail)):
            begin, end = max(first - tile * tail, 0), min(last - tile * tail, tail)
            yield Piece(*_position(schedule, whole + tile), head + begin, head + end)


def _share(total: int, count: int, owner: int) -> tuple[int, int]:
    least, larger = divmod(total, count)
    return owner * least + min(owner, larger), (owner + 1) * least + min(owner + 1, larger)


def _position(schedule: Schedule, tile: int) -> tuple[int, int, int]:
    across, along = (schedule.tiles_m, schedule.tiles_n)[:: -1 if schedule.along_n else 1]
    batch, tile = divmod(tile, across * along)
    band, tile = divmod(tile, schedule.band * along)
    step, offset = divmod(tile, min(schedule.band, across - band * schedule.band))
    fast, slow = band * schedule.band + offset, along - 1 - step if band % 2 else step
    return (slow, fast, batch) if schedule.along_n else (fast, slow, batch)


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    geometry: Geometry = design.context["geometry"]
    budget = {key: x._asdict() if isinstance(x, Box) else x for key, x in vars(design.context["budget"]).items()}
    return {
        **geometry.layout(),
        "budget": budget | {"shared_limit": geometry.shared_limit},
        "program": _program(geometry),
        "schedule": _schedule(design, geometry, shape, device) if shape else None,
    }


def _program(geometry: Geometry) -> dict[str, Any]:
    formula, types = geometry.epilogue, geometry.types
    return {
        "outputs": {str(x.target): types.dtype_of(name) for name, x in formula.outputs.items()},
        "columns": formula.columns,
        "passes": ports_of(formula).last_pass + 1,
        "strip": [16 * geometry.strip.slices, geometry.strip.columns],
        "trades": geometry.trades,
    }


def _schedule(design: Design, geometry: Geometry, shape: dict[str, int], device: Device) -> dict[str, Any]:
    spec, tiling, sums = spec_of(design.kernel), tiling_for(design.kernel, shape["m"]), geometry.sums
    out_bytes = types_of(design.kernel).out_bytes
    m, n, k = shape["m"], shape["n"] // sums, shape["k"]
    size = geometry.format.size
    rows = (size * (k if geometry.a_k_major else m), size * (k if geometry.b_k_major else n * sums), out_bytes * n)
    problem = Problem.of(m, n, k, shape["batch"], out_bytes, rows)
    workers = cost.likely_workers(device.sms, tiling, device)
    time, schedule = cost.best_schedule(problem, tiling, device, workers, spec.choice(None))
    if schedule.whole_tiles + schedule.slots > MAX_PIECES:
        raise UsageError(f"--shape: this has over {MAX_PIECES:,} pieces of work, which is too many to list.")
    blocks, demands = tiling.blocks, cost.model_of(problem, tiling, device).demands(schedule)
    demands = {name: min(us, time) for name, us in demands.items()}  # the time is corrected, and they are not
    moved = shape["batch"] * (k * (m * size + n * sums * geometry.format.b.bytes) + m * n * out_bytes)
    return {
        "shape": shape,
        "sms": device.sms,
        "blocks": schedule.workers * blocks,
        "kind": str(schedule),
        "estimated_us": round(time, 1),
        "tflops": round(2e-6 * shape["batch"] * m * n * sums * k / time, 1),
        "gb_per_s": round(1e-3 * moved / time),
        "demands_us": {name: round(us, 1) for name, us in sorted(demands.items(), key=lambda x: -x[1]) if us},
        "cluster_tile": [x * count for x, count in zip(spec.tile, (*tiling.cluster, spec.cluster_k), strict=True)],
        "scratch_bytes": 4 * sum(tiling.scratch_words(schedule.shared_tiles, schedule.slots)),
        **schedule._asdict(),
        "work": [
            {
                "sms": list(range(worker * blocks, (worker + 1) * blocks)),
                "pieces": [piece._asdict() for piece in pieces(schedule, worker)],
            }
            for worker in range(schedule.workers)
        ],
    }
