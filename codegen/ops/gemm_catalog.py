"""The GEMM kernels that the JIT chooses among. Each costs a compile, so one layer is offered only a few."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from runtime import cost
from runtime.driver import Device
from runtime.ops.gemm import GemmRequest
from runtime.ops.gemm_spec import Spec
from runtime.schedule import Choice, Problem, Tiling

from ..hopper import times
from .common import formula_tag

PER_LAYER = 8
# The sizes of M that a layer's kernels are chosen for. Odd numbers of tiles are there because they suit other clusters.
_ROWS = (1, 16, 64, 128, 192, 256, 384, 512, 640, 896, 1024, 1408, 2048, 2688, 4096, 5504, 8192)


class Choices(NamedTuple):
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    pingpong: bool = False


_PAIRED = ((128, 256, 64), (128, 192, 64), (128, 160, 64), (128, 128, 64), (128, 96, 64), (128, 64, 64))
POOL = (
    *(
        Choices(tile, pair)
        for tile in (*_PAIRED, (192, 192, 64), (64, 128, 64), (64, 64, 128))
        for pair in ((2, 1), (1, 2))
    ),
    *(Choices(tile, (1, 2)) for tile in ((256, 160, 64), (256, 128, 64), (128, 224, 64))),
    *(Choices(tile, (2, 2)) for tile in ((128, 256, 64), (128, 192, 64), (128, 128, 64), (128, 64, 64), (64, 64, 128))),
    *(Choices(tile, (2, 1), pingpong=True) for tile in ((128, 192, 64), (128, 128, 64))),
    *(Choices(tile, (1, 1)) for tile in ((128, 64, 64), (64, 112, 128), (64, 64, 128), (64, 32, 128))),
)


def pool(request: GemmRequest) -> list[Choices]:
    """Without those over the SM limit, and those that would load a row-major B in narrow boxes."""
    width = (64 if request.layout["b"] == "row" else 16) * (1 + request.gated)
    return [x for x in POOL if math.prod(x.cluster) <= request.sms and x.tile[1] % width == 0]


def shortlist(request: GemmRequest, specs: Sequence[Spec]) -> tuple[int, ...]:
    """The indices of the kernels that together serve this layer best. M plays no part in the choice."""
    _, n, k, batch, out_bytes, (_, b, _), *_ = request.problem
    k, batch = (1 << round(math.log2(max(size, 1))) for size in (k, batch))  # so that near layers share the work
    layer = Problem.of(0, n, k, batch, out_bytes, (b, b, n * out_bytes))
    return _shortlist(layer, request.device, request.sms, tuple((spec.tiling, spec.choice(None)) for spec in specs))


@functools.lru_cache(maxsize=1024)
def _shortlist(layer: Problem, device: Device, sms: int, kernels: tuple[tuple[Tiling, Choice], ...]) -> tuple[int, ...]:
    def log_time(m: int, tiling: Tiling, choice: Choice) -> float:
        workers = cost.likely_workers(sms, tiling.cluster)
        return math.log(cost.best_schedule(layer._replace(m=m), tiling, device, workers, choice)[0])

    table = [[log_time(m, *kernel) for m in _ROWS] for kernel in kernels]
    best, chosen = [math.inf] * len(_ROWS), list[int]()
    for _ in range(PER_LAYER):
        index = min(range(len(table)), key=lambda index: sum(map(min, best, table[index])))
        if index in chosen:
            break
        chosen.append(index)
        best = list(map(min, best, table[index]))
    return tuple(chosen)


def name(
    choices: Choices, dtype: dict[str, str], layout: dict[str, str], formula: str, operands: dict[str, str]
) -> str:
    """Reads well in a profiler. The epilogue, which could be long, appears as a hash."""
    words = [dtype["a"], layout["a"] + layout["b"], times(choices.tile)]
    words += ["c" + times(choices.cluster)] + ["pingpong"] * choices.pingpong
    words += [f"to_{dtype['out']}"] * (dtype["out"] != dtype["a"])
    words += [formula_tag(formula, operands)] * (formula != "acc")
    return "_".join(words)
