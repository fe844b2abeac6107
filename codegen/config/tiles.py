"""Chooses a kernel's tiling for its `shapes`, by the cost model, among those that the JIT would choose from."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core.errors import Error
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.integers import ceil_div

from ..errors import RuleError
from ..ops import OPERATIONS
from ..rehearsal import Demand, rehearse, typical_device
from ..render import Design
from .fields import KernelConfig, show
from .member import Member, label

_MOST_SHAPES = 32  # that are estimated
_MOST_KERNELS = 8
_NEAR = 1.02  # of the best time, where `tile: auto` stops adding kernels
_FAR = 1.25
_NOT_CHOSEN = ("splits", "raster", "swizzle", "programmatic_launch")


class Option(NamedTuple):
    keys: dict[str, Any]
    times: list[float]  # for each shape


class _Shapes:
    """Some of a kernel's, spread over its list. One that no call could have is left to `verify` to report."""

    def __init__(self, kernel: Kernel) -> None:
        self.device, self.demands, shapes = typical_device(kernel.arch), list[Demand](), kernel.spec["shapes"]
        self.shapes: list[dict[str, int]] = []
        for shape in shapes[:: ceil_div(len(shapes), _MOST_SHAPES)] if shapes and "tile" in kernel.spec else ():
            with contextlib.suppress(Error):
                if demands := rehearse(kernel, shape, self.device).demands:
                    self.demands.append(demands[0])
                    self.shapes.append(shape)

    def times(self, kernel: Kernel) -> list[float]:
        return [x.us(kernel, self.device) for x in self.demands]

    def options(self, config: KernelConfig, base: Kernel, serves_all: bool) -> Iterator[Option]:
        """With `serves_all`, only kernels that take every call that `base` does."""
        operation, free = (
            OPERATIONS[base.op],
            [x for x in config.TILING if not config.fixes(x) and x not in _NOT_CHOSEN],
        )
        requests = dict.fromkeys(x.request for x in self.demands)
        offered = (x.kernel for request in requests for x in operation.candidates(request, base.arch, self.device.sms))
        tilings = (_tiling(x, free) for x in offered if (x.template, x.arch) == (base.template, base.arch))
        for keys in {repr(keys): keys for keys in tilings}.values():
            with contextlib.suppress(RuleError):
                kernel = operation.design(config.model_copy(update=keys), base.family).kernel
                if not serves_all or _abilities(kernel) == _abilities(base):
                    yield Option(keys, self.times(kernel))


def _tiling(kernel: Kernel, keys: Sequence[str]) -> dict[str, Any]:
    """Stages stay `auto`, unless there are none."""
    return {key: kernel.spec[key] for key in keys if key in kernel.spec and (key != "stages" or not kernel.spec[key])}


def _abilities(kernel: Kernel) -> object:
    return kernel.skeleton, kernel.spec.get("schedule")


def _total(times: Sequence[float]) -> float:
    return sum(map(math.log, times))


def with_best_tile(member: Member) -> Member:
    """The one that is best over all the shapes. The tuner may still try any other."""
    shapes, base = _Shapes(member.design.kernel), member.design.kernel
    options = [Option({}, shapes.times(base)), *shapes.options(member.config, base, serves_all=True)]
    keys = min(options, key=lambda option: _total(option.times)).keys

    def make(config: KernelConfig) -> Design:
        return member.make(config if config.fixes("tile") else config.model_copy(update=keys))

    return dataclasses.replace(member, design=make(member.config), make=make)


def best_few(member: Member) -> list[Member]:
    """A family in which each shape finds a kernel that is near its best."""
    shapes, base = _Shapes(member.design.kernel), member.design.kernel
    options = [*shapes.options(member.config, base, serves_all=False)]
    if not options:
        return [member]
    least, so_far = [*map(min, zip(*(x.times for x in options), strict=True))], [math.inf] * len(shapes.demands)
    chosen: dict[str, Member] = {}
    while len(chosen) < _MOST_KERNELS and any(x > _NEAR * y for x, y in zip(so_far, least, strict=True)):
        best = min(options, key=lambda option: _total([*map(min, so_far, option.times)]))
        so_far, name = [*map(min, so_far, best.times)], f"{member.config.name}_{label('tile', best.keys['tile'])}"
        name += f"_{len(chosen) + 1}" * (name in chosen)
        config = member.config.model_copy(update={**best.keys, "name": name})
        chosen[name] = dataclasses.replace(member, design=member.make(config), config=config)
    return [*chosen.values()]


def doubt(config: KernelConfig, kernels: Sequence[Kernel]) -> str:
    """If these kernels, which serve the same calls, are far from the best for one of their shapes, says so."""
    shapes = _Shapes(kernels[0])
    untiled = config.model_construct(**{key: x for key, x in config.given().items() if key not in config.TILING})
    if not (options := [*shapes.options(untiled, kernels[0], serves_all=False)]):
        return ""
    own = [*map(min, zip(*map(shapes.times, kernels), strict=True))]
    at, best = max(((at, x) for at in range(len(own)) for x in options), key=lambda x: own[x[0]] / x[1].times[x[0]])
    if own[at] < _FAR * best.times[at]:
        return ""
    changed = {key: x for key, x in best.keys.items() if key in ("tile", "warps") or x != kernels[0].spec.get(key)}
    return (
        f"the cost model expects {own[at]:.1f} µs for {OPERATIONS[kernels[0].op].shape_text(shapes.shapes[at])}, and"
        f" {best.times[at]:.1f} with {show(changed)}. `tile: auto` would choose for its shapes."
    )
