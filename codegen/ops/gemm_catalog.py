"""The GEMM kernels that the JIT chooses among. Each costs a compile, so one layer is offered only a few."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime import DeviceError, cost, epilogue
from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.gemm import GemmRequest
from cutlass_codegen.runtime.ops.gemm_spec import Spec, Types
from cutlass_codegen.runtime.schedule import Choice, Problem, Tiling

from ..config.fields import KernelConfig
from ..errors import RuleError
from ..render import Design
from ..rules import hopper, portable
from ..rules.gemm import tile_depth, times
from .common import arch_tag, formula_tag

PER_LAYER = 8
# The sizes of M that a layer's kernels are chosen for. Odd numbers of tiles are there because they suit other clusters.
_ROWS = (1, 16, 64, 128, 192, 256, 384, 512, 640, 896, 1024, 1408, 2048, 2688, 4096, 5504, 8192)


class Choices(NamedTuple):
    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    stages: int | str = "auto"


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


# Where B goes through registers.
TURNED_POOL = (
    *(Choices((m, 128, 64), cluster) for m in (128, 64) for cluster in ((2, 1), (1, 2))),
    *(Choices(tile, (1, 1)) for tile in ((64, 256, 64), (48, 256, 64), (32, 256, 64), (32, 128, 64), (16, 64, 64))),
)


QUANTIZED_POOL = (
    *(Choices((m, n, 64), (1, 1)) for m in (16, 32, 64) for n in (64, 128)),
    *(Choices((m, 256, 64), (1, 1)) for m in (16, 32)),
    *(Choices((m, 128, 64), (1, 2)) for m in (96, 128, 192, 256)),
    *(Choices((m, 256, 64), (1, 2)) for m in (64, 128)),
)


# These serve every operation. A tile that does not fit the architecture is left out.
PORTABLE_POOL = (
    *(Choices(tile) for tile in ((128, 256, 64), (128, 256, 32), (128, 128, 32), (128, 64, 64), (64, 128, 64))),
    *(Choices(tile) for tile in ((64, 64, 64), (128, 32, 64), (32, 128, 64), (16, 128, 64), (16, 64, 64))),
)
PORTABLE_QUANTIZED_POOL = (*(Choices((m, 128, 64)) for m in (16, 32, 64, 128)), Choices((16, 64, 64)))


def legal(
    model: type[KernelConfig],
    design: Callable[[Any, str], Design],
    request: Any,
    arch: str,
    layout: dict[str, str],
    pool: Sequence[Choices],
) -> list[Design]:
    """The kernels that serve a request and pass the rules. `pool` is the operation's for Hopper's usual product."""
    form = request.format
    if arch == HOPPER:
        pool = _hopper_pool(form, layout.get("b", "col"), epilogue.parse(request.epilogue, epilogue.ANY).gated, pool)
    else:
        pool = PORTABLE_QUANTIZED_POOL if form.bits else PORTABLE_POOL
        layout = layout if portable.takes_row_major_b(form) else {**layout, "b": "col"}
    keys = json.dumps({"op": request.op, "arch": arch, **request.fields(), "layout": layout}, sort_keys=True)
    scaled = (x._replace(tile=(*x.tile[:2], tile_depth(form, x.tile[2]))) for x in pool)
    return [y for x in scaled if math.prod(x.cluster) <= request.sms and (y := _design(model, design, keys, x))]


def _hopper_pool(form: Format, b_layout: str, gated: bool, usual: Sequence[Choices]) -> Sequence[Choices]:
    """Without those that would load a row-major B in narrow boxes."""
    if hopper.product_for(form, b_layout == "col") in hopper.TURNED:
        return QUANTIZED_POOL if form.bits else TURNED_POOL
    return [x for x in usual if x.tile[1] % ((64 if b_layout == "row" else 16) * (1 + gated)) == 0]


@functools.lru_cache(maxsize=4096)
def _design(
    model: type[KernelConfig], design: Callable[[Any, str], Design], wanted: str, choices: Choices
) -> Design | None:
    keys = json.loads(wanted)
    words = [
        "".join(keys["layout"].values()),
        times(choices.tile),
        ("c" + times(choices.cluster)) * (keys["arch"] == HOPPER),
    ]
    name = kernel_name(keys, *words, *["pingpong"] * choices.pingpong)
    try:
        return design(model.model_construct(name=name, **keys, **choices._asdict()), name)
    except RuleError as error:
        if error.key == "arch":
            raise DeviceError(error.reason) from None
        return None


def shortlist(request: GemmRequest, specs: Sequence[Spec]) -> tuple[int, ...]:
    """The indices of the kernels that together serve this layer best. M plays no part in the choice."""
    _, n, k, batch, out_bytes, (_, b, _), *_ = request.problem
    k, batch = (1 << round(math.log2(max(size, 1))) for size in (k, batch))  # so that near layers share the work
    layer = Problem.of(0, max(n, 1), k, batch, out_bytes, (b, b, n * out_bytes))
    return _shortlist(layer, request.device, request.sms, tuple((spec.tiling, spec.choice(None)) for spec in specs))


@functools.lru_cache(maxsize=1024)
def _shortlist(layer: Problem, device: Device, sms: int, kernels: tuple[tuple[Tiling, Choice], ...]) -> tuple[int, ...]:
    def log_time(m: int, tiling: Tiling, choice: Choice) -> float:
        workers = cost.likely_workers(sms, tiling, device)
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


def kernel_name(keys: Mapping[str, Any], *choices: str) -> str:
    """Reads well in a profiler. The epilogue, which could be long, appears as a hash."""
    form, out = Types(**{key: keys[key] for key in Types.__annotations__}).format, keys["dtype"]["out"]
    words = [{"grouped_gemm": "g", "moe_gemm": "m"}.get(keys["op"], ""), form.name, *choices]
    words += [f"to_{out}"] * (out != form.default_out)
    words += [formula_tag(keys["epilogue"], keys["operands"])] * (keys["epilogue"] != "acc")
    return "_".join(filter(None, [*words, arch_tag(keys["arch"])]))
