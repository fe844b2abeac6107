"""What runs in a worker that has a GPU. Kernels arrive compiled, so it needs no compiler."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime import Error, Library
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.core.program import Binary, Program
from cutlass_codegen.runtime.planning.plan import Report, Request

from ..errors import CheckError
from ..ops import OPERATIONS

Options = dict[str, Any]
_SCHEDULES: tuple[Options, ...] = (
    {"schedule": "data_parallel"},
    {"schedule": "stream_k"},
    *({"splits": x} for x in (2, 3, 4, 8)),
)
_SCHEDULE_MARGIN = 1.3  # over the model's own choice, within which another schedule is worth timing
_TOLERANCE = 2.0**-7  # between two kernels that sum in different orders, as a share of an element and a typical one


class Built(NamedTuple):
    kernel: Kernel
    binary: Binary | None


class Ranking(NamedTuple):
    gpu: str
    sizes: tuple[int, ...]
    default: str  # the member that the model picks
    estimates: dict[str, float]


class Race(NamedTuple):
    default_us: float
    peer_us: float | None
    times: list[tuple[float, str, Options]]


class _Catalog:
    def __init__(self, kernels: Sequence[Built]) -> None:
        self._binaries = dict(kernels)
        self.kernels = list(self._binaries)

    def offer(self, request: Request) -> Sequence[Kernel]:
        return [kernel for kernel in self.kernels if kernel.op == request.op]

    def built(self, kernel: Kernel) -> Binary | None:
        return self._binaries[kernel]

    def program(self, kernel: Kernel) -> Program:
        raise CheckError(f"kernel '{kernel.name}' was not compiled.")


def rank(
    members: Sequence[Kernel], candidates: Sequence[Kernel], helpers: Sequence[Built], shape: dict[str, int]
) -> Ranking:
    """By the cost model, on this GPU."""
    candidates = [kernel for kernel in candidates if driver.device(0).runs(kernel)]
    inputs = _sets(members[0], shape)[0]

    def plan(kernels: Sequence[Kernel]) -> Report:
        library = _library([*(Built(kernel, None) for kernel in kernels), *helpers])
        report: Report = inputs.run(functools.partial(library.plan, kernels[0].family))
        return report

    default = plan(members)
    estimates = {kernel.name: plan([kernel]).estimated_us for kernel in candidates}
    return Ranking(driver.device(0).name, default.sizes, str(default.kernel), estimates)


def verify(built: Built, helpers: Sequence[Built]) -> None:
    """Against float64, on the awkward shapes of `codegen verify`."""
    kernel = dataclasses.replace(built.kernel, spec=built.kernel.spec | {"shapes": []})
    library, device = _library([Built(kernel, built.binary), *helpers]), driver.device(0)
    with driver.on_device(device.index):
        for check in OPERATIONS[kernel.op].verify(library, kernel, (), device):
            if not check.passed:
                raise CheckError(f"it is wrong on {check.shape}: {check.worst}.")


def race(
    default: Built,
    entrants: Sequence[tuple[Built, Options | None]],
    helpers: Sequence[Built],
    shape: dict[str, int],
    final: bool,
) -> Race:
    """Each entrant must first agree with the default on this shape. Without options, it tries its likely schedules."""
    from ..bench import timing

    sets = _sets(default.kernel, shape)
    library = _library([default, *helpers])
    expected = sets[0].result(usual := library[default.kernel.name])
    rough = sets[0].run(functools.partial(library.plan, default.kernel.name)).estimated_us
    calls, runs = [_call(sets, usual, {})], []
    for built, given in entrants:
        library, name = _library([built, *helpers]), built.kernel.name
        for options in [given] if given is not None else _schedules(sets[0], library, built.kernel):
            _compare(sets[0].result(library[name], **options), expected, sets[0].out.dtype)
            calls.append(_call(sets, library[name], options))
            runs.append((name, options))
    peers = [lambda index: sets[index].peer()] if final and _has_peer(sets) else []
    default_us, *times = timing.microseconds([*calls, *peers], len(sets), rough, rounds=timing.ROUNDS if final else 4)
    return Race(default_us, times[-1] if peers else None, [(us, *run) for us, run in zip(times, runs, strict=False)])


def _library(kernels: Sequence[Built]) -> Library:
    return Library(_Catalog(kernels), compile=False, cache_dir=None, repack="allow")


_held: dict[str, list[Any]] = {}


def _sets(kernel: Kernel, shape: dict[str, int]) -> list[Any]:
    """Only the last shape's are kept."""
    from ..bench import timing
    from .inputs import Inputs

    call = OPERATIONS[kernel.op].call(kernel.spec, shape)
    if (key := repr((kernel.op, call))) not in _held:
        _held.clear()
        _held[key] = timing.rotation(lambda: Inputs(kernel.op, call))
    return _held[key]


def _call(sets: Sequence[Any], function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[[int], object]:
    return lambda index: sets[index].run(function, **options)


def _schedules(inputs: Any, library: Library, kernel: Kernel) -> list[Options]:
    """Those that differ from each other, and that the model thinks near its own."""
    if kernel.op not in ("gemm", "conv2d") or kernel.spec.get("schedule") != "auto":
        return [{}]
    reports = [
        (options, inputs.run(functools.partial(library.plan, kernel.name), **options)) for options in ({}, *_SCHEDULES)
    ]
    limit, distinct = _SCHEDULE_MARGIN * reports[0][1].estimated_us, dict[tuple[int, int], Options]()
    for options, report in reports:
        if report.estimated_us <= limit:
            distinct.setdefault((report.sms, report.scratch_bytes), options)
    return list(distinct.values())


def _compare(got: Any, expected: Any, dtype: Any) -> None:
    import torch

    tolerance = max(_TOLERANCE, 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0)
    typical = float(expected.nan_to_num(0, 0, 0).abs().mean())
    if (wrong := ~got.isclose(expected, tolerance, tolerance * typical, equal_nan=True)).any():
        raise CheckError(f"it disagrees with the default kernel at {wrong.nonzero()[0].tolist()}.")


def _has_peer(sets: Sequence[Any]) -> bool:
    try:
        for inputs in sets:
            inputs.peer()
    except (RuntimeError, Error):
        return False
    return True
