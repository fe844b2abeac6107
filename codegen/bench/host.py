"""The `host` suite: the time that a call takes on the CPU, at a repeated shape and at new ones."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cutlass_codegen import runtime
from cutlass_codegen.runtime.library import Library

from .. import jit
from ..ops import OPERATIONS
from .report import Result
from .workloads import Growing

SUITE = "host"
_CALLS, _ROUNDS = 500, 21
_REPEATS = 4  # of a call at each new shape
_BETWEEN_WAITS = 50  # shapes, so that the driver's queue never fills and makes a call wait


def measure(back_to_back: bool = False) -> Iterator[Result]:
    yield from _beside_torch(jit())
    for operation in OPERATIONS.values():
        for growing in operation.benchmarks.growing():
            yield from _new_shapes(growing)


def _beside_torch(library: Library) -> Iterator[Result]:
    def matrix(rows: int, columns: int) -> Any:
        return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")

    def mean_us(product: Callable[..., object], arrays: Sequence[tuple[Any, Any, Any]]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for a, b, out in arrays:
            product(a, b, out=out)
        return (time.perf_counter() - start) * 1e6 / len(arrays)

    sets = [(matrix(128, 64), matrix(128, 64).T, matrix(128, 128)) for _ in range(_CALLS)]
    cases = {"same arrays": sets[:1] * _CALLS, "new addresses": sets, "allocating": [(*sets[0][:2], None)] * _CALLS}
    for label, arrays in cases.items():
        rounds = [[mean_us(product, arrays) for product in (library.gemm, torch.mm)] for _ in range(_ROUNDS)]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        yield Result(SUITE, f"repeated 128x128x64, {label}", "", ours, "torch.mm", peer)


def _new_shapes(growing: Growing) -> Iterator[Result]:
    """Half of the sizes meet a library that has only just loaded its kernels, and then the other half follow."""
    sizes = random.Random(0).sample(growing.sizes, len(growing.sizes))
    halves = {"just loaded": sizes[::2], "warm": sizes[1::2]}
    desk = jit()
    for size in sizes:
        growing.call(desk, size)()
    with tempfile.TemporaryDirectory() as folder:
        desk.save(folder)
        library = runtime.load(folder, compile=False)
        library.preload()
    for state, half in halves.items():
        times = []
        for index, size in enumerate(half):
            if index % _BETWEEN_WAITS == 0:
                torch.cuda.synchronize()
            times.append(_first_and_repeated(growing.call(library, size)))
        new, repeated = [first for first, _ in times], statistics.median(again for _, again in times)
        for name, average in (("median", statistics.median), ("mean", statistics.mean)):
            yield Result(SUITE, f"new {growing.label}, {state}, {name}", "", average(new), "repeated", repeated)


def _first_and_repeated(call: Callable[[], object]) -> tuple[float, float]:
    """The times of a first call and of its last repeat, which have the same sizes and the same noise."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times[0], times[-1]
