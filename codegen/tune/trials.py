"""What runs in a worker that has a GPU. Kernels arrive compiled, so it needs no compiler."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime import Error, Library
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.ops import OPERATIONS as METHODS
from cutlass_codegen.runtime.planning.plan import Report

from ..checks.inputs import Inputs
from ..checks.verify import verify as verify_kernel
from ..errors import CheckError
from ..ops import OPERATIONS
from ..prebuilt import Built, library_of

Options = dict[str, Any]
_SCHEDULES: tuple[Options, ...] = (
    {"schedule": "data_parallel"},
    {"schedule": "stream_k"},
    *({"splits": x} for x in (2, 3, 4, 8)),
)
_SCHEDULE_MARGIN = 1.3  # over the model's own choice, within which another schedule is worth timing
_TOLERANCE = 2.0**-7  # between two kernels that sum in different orders, as a share of an element and a typical one


class Ranking(NamedTuple):
    gpu: str
    sizes: tuple[int, ...]
    default: str  # the member that the model picks
    estimates: dict[str, float]


class Race(NamedTuple):
    default_us: float
    peer_us: float | None
    times: list[tuple[float, str, Options]]


def rank(
    members: Sequence[Kernel], candidates: Sequence[Kernel], helpers: Sequence[Built], shape: dict[str, int]
) -> Ranking:
    """By the cost model, on this GPU."""
    candidates = [kernel for kernel in candidates if driver.device(0).runs(kernel)]
    inputs = _sets(members[0], shape)[0]

    def plan(kernels: Sequence[Kernel]) -> Report:
        library = library_of([*(Built(kernel, None) for kernel in kernels), *helpers])
        report: Report = inputs.run(functools.partial(library.plan, kernels[0].family))
        return report

    default = plan(members)
    estimates = {kernel.name: plan([kernel]).estimated_us for kernel in candidates}
    return Ranking(driver.device(0).name, default.sizes, str(default.kernel), estimates)


def verify(built: Built, helpers: Sequence[Built]) -> None:
    """Against float64, on the awkward shapes of `codegen verify`."""
    kernel = dataclasses.replace(built.kernel, spec=built.kernel.spec | {"shapes": []})
    library, device = library_of([Built(kernel, built.binary), *helpers]), driver.device(0)
    with driver.on_device(device.index):
        for check in verify_kernel(library, kernel, (), device):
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
    library = library_of([default, *helpers])
    expected = _results(sets[0], usual := library[default.kernel.name])
    rough = sets[0].run(functools.partial(library.plan, default.kernel.name)).estimated_us
    calls, runs = [_call(sets, usual, {})], []
    for built, given in entrants:
        library, name = library_of([built, *helpers]), built.kernel.name
        for options in [given] if given is not None else _schedules(sets[0], library, built.kernel):
            _compare(_results(sets[0], library[name], **options), expected)
            calls.append(_call(sets, library[name], options))
            runs.append((name, options))
    peers = _peers(default.kernel, sets) if final else []
    default_us, *times = timing.microseconds([*calls, *peers], len(sets), rough, rounds=timing.ROUNDS if final else 4)
    return Race(default_us, times[-1] if peers else None, [(us, *run) for us, run in zip(times, runs, strict=False)])


_held: dict[str, list[Any]] = {}


def _sets(kernel: Kernel, shape: dict[str, int]) -> list[Any]:
    """Only the last shape's are kept."""
    from ..bench import timing
    from ..checks.tensors import Tensors

    call = OPERATIONS[kernel.op].call(kernel.spec, shape)
    if (key := repr((kernel.op, shape, [x._replace(draw=None) for x in call.arrays.values()], call[2:]))) not in _held:
        _held.clear()
        _held[key] = timing.rotation(lambda: Inputs(call, Tensors()))
    return _held[key]


def _results(inputs: Inputs, function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Every output by its name. They are new arrays, which the timed calls do not write."""
    inputs.poison()
    inputs.run(function, **options)
    return {name: x.clone() for name, x in zip(inputs.call.outputs, inputs.outputs, strict=True)}


def _call(sets: Sequence[Any], function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[[int], object]:
    return lambda index: sets[index].run(function, **options)


def _schedules(inputs: Any, library: Library, kernel: Kernel) -> list[Options]:
    """Those that differ from each other, and that the model thinks near its own."""
    if "schedule" not in METHODS[kernel.op].options._fields or kernel.spec.get("schedule") != "auto":
        return [{}]
    reports = [
        (options, inputs.run(functools.partial(library.plan, kernel.name), **options)) for options in ({}, *_SCHEDULES)
    ]
    limit, distinct = _SCHEDULE_MARGIN * reports[0][1].estimated_us, dict[tuple[int, int], Options]()
    for options, report in reports:
        if report.estimated_us <= limit:
            distinct.setdefault((report.sms, report.scratch_bytes), options)
    return list(distinct.values())


def _compare(results: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    import torch

    for name, result in results.items():
        got, expected, dtype = result.float(), defaults[name].float(), result.dtype
        tolerance = max(_TOLERANCE, 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0)
        typical = float(expected.nan_to_num(0, 0, 0).abs().mean())
        if (wrong := ~got.isclose(expected, tolerance, tolerance * typical, equal_nan=True)).any():
            place = f"{name * (len(results) > 1)}{wrong.nonzero()[0].tolist()}"
            raise CheckError(f"it disagrees with the default kernel at {place}.")


def _peers(kernel: Kernel, sets: Sequence[Inputs]) -> list[Callable[[int], object]]:
    """Torch's plain operation, if it has one that takes these arrays."""
    try:
        peers = [peer for peer in map(OPERATIONS[kernel.op].peer, sets) if peer]
        for peer in peers:
            peer()
    except (RuntimeError, Error):
        return []
    return [lambda index: peers[index]()] if peers else []
