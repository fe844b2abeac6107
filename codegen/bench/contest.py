"""Checks one workload against float64, and then times it beside its peers. Importing this imports torch."""

import abc
import functools
import importlib.util
import statistics
import sys
from collections.abc import Callable
from typing import Any

from cutlass_codegen.runtime.library import Library

from ..checks.calls import Call
from ..checks.inputs import Inputs
from ..checks.tensors import Tensors
from ..errors import CheckError
from ..ops import OPERATIONS
from . import timing
from .report import Result
from .workloads import Workload

Run = Callable[[Callable[..., Any]], Any]  # calls a library's method, or its `plan`, on the inputs
Peers = dict[str, Callable[[], Any]]

_SPECIALISTS_ERROR = 0.25  # relative, over a whole result. One that quantizes in its own way is still within this.


class Contest(abc.ABC):
    """One set of inputs, our calls on them, and the peers'."""

    unit = "µs"  # in the table
    rivals = 1  # the ratio is over the quickest of this many peers, which come first

    def __init__(self, method: str, call: Call, flops: int) -> None:
        self.method, self.inputs, self.flops = method, Inputs(call, Tensors()), flops
        self.runs: list[Run] = [self.inputs.run]  # our time is their mean
        self.variants: dict[str, Run] = {}  # of our call, which give the same result

    @property
    def read_bytes(self) -> int:
        return self.inputs.read_bytes

    @property
    def moved_bytes(self) -> int:
        return self.read_bytes + int(self.inputs.outputs[0].nbytes)

    @abc.abstractmethod
    def peers(self) -> Peers:
        """Each does the same work, or is there to show what the work costs."""

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        """By its module's name, how to prepare each optional library that has a kernel for this workload."""
        return {}

    def check(self, run: Run, function: Callable[..., Any]) -> str:
        """Says which element is wrong, if any is."""
        self.inputs.poison()
        run(function)
        worst, where = OPERATIONS[self.method].compare(self.inputs.values())
        return f"{list(worst.at)}{where} is {worst.got}, not {worst.expected}" if worst.ratio > 1 else ""


def kernels_of(library: Library, workload: Workload) -> set[str | None]:
    contest = workload.contest(library)
    plan = functools.partial(library.plan, contest.method)
    return {run(plan).kernel for run in (contest.runs[0], *contest.variants.values())}


def measure(library: Library, workload: Workload, back_to_back: bool = False) -> Result:
    sets = timing.rotation(lambda: workload.contest(library))
    first, function = sets[0], getattr(library, sets[0].method)
    for run in (first.runs[0], *first.variants.values()):
        if wrong := first.check(run, function):
            raise CheckError(f"{workload.label}: {wrong}. It was not timed.")
    report = first.runs[0](functools.partial(library.plan, first.method))

    installed = [
        name for name in first.specialists() if importlib.util.find_spec(name) and _agrees(first, name, workload)
    ]
    calls = [
        [functools.partial(run, function) for run in (*x.runs, *x.variants.values())]
        + [*(peers := x.peers()).values(), *(x.specialists()[name]() for name in installed)]
        for x in sets
    ]
    contestants = [functools.partial(lambda own, index: own[index](), own) for own in zip(*calls, strict=True)]
    times = timing.microseconds(contestants, len(sets), report.estimated_us, back_to_back=back_to_back)

    ours, others = (
        times[: len(first.runs)],
        dict(zip([*first.variants, *peers, *installed], times[len(first.runs) :], strict=True)),
    )
    us, peer = statistics.mean(ours), min([*peers][: first.rivals], key=others.__getitem__)
    peer_us = min(map(others.pop, [*peers][: first.rivals]))
    kernel = ", ".join([str(report.kernel), str(report.schedule), *(f"repacks {name}" for name in report.repacks)])
    rates = first.flops / us / 1e6, first.moved_bytes / us / 1e3
    longest = max(ours) if len(ours) > 1 else None
    return Result(workload.suite, workload.title, kernel, us, peer, peer_us, *rates, others, longest, first.unit)


def _agrees(contest: Contest, name: str, workload: Workload) -> bool:
    """Whether a specialist takes the workload, and gives about what our checked call has given."""
    ours = contest.inputs.outputs[0].float().norm()
    try:
        theirs = contest.specialists()[name]()()
        if theirs.shape == contest.inputs.outputs[0].shape:
            error = (theirs.float() - contest.inputs.outputs[0].float()).norm() / ours
        else:  # its rows are padded with zeros
            error = abs(theirs.float().norm() / ours - 1)
        reason = "" if error < _SPECIALISTS_ERROR else f"its result is off by {error:.2f}"
    except Exception as failure:  # each library has its own ways to refuse a shape
        reason = f"{type(failure).__name__}: {str(failure)[:200]}"
    if reason:
        print(f"{name} is left out of {workload.label}: {reason}", file=sys.stderr)
    return not reason
