"""Times the JIT's bf16 GEMM kernels under several schedules, on random shapes, for the two fits.

Preparing a shape takes far longer than timing it. So several processes prepare one each, and then time in turn.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cutlass_codegen.bench import timing
from cutlass_codegen.build import compile_all
from cutlass_codegen.ops import OPERATIONS
from cutlass_codegen.ops.gemm.bench import GemmContest
from cutlass_codegen.ops.gemm.workloads import GemmWorkload
from cutlass_codegen.render import Design, render
from cutlass_codegen.resolver import Resolver
from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.ops.gemm.choose import GemmRequest
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.choose import Usable
from cutlass_codegen.runtime.product.schedule import Choice, Problem, Schedule
from cutlass_codegen.runtime.product.spec import Types, spec_of, tiling_of

CHOICES: list[Choice] = [("auto", None), ("data_parallel", None), ("stream_k", None)]
CHOICES += [("split_k", splits) for splits in (2, 4, 12)]
# The ranges of M, N, K and the batches, which are drawn from in turn.
RANGES = (
    ((128, 8192), (128, 8192), (128, 16384), (1, 1)),
    ((1, 256), (128, 32768), (256, 16384), (1, 1)),  # few rows
    ((1, 4096), (8, 2048), (8, 2048), (1, 1)),  # small
    ((128, 8192), (128, 8192), (128, 8192), (1, 1)),
    ((4096, 800_000), (16, 1024), (16, 1024), (1, 1)),  # tall
    ((400, 16384), (64, 4096), (64, 4096), (1, 1)),
    ((512, 16384), (1024, 32768), (1024, 16384), (1, 1)),  # large enough to meet the power limit
    ((128, 8192), (128, 8192), (128, 8192), (1, 1)),
    ((32, 2048), (32, 2048), (32, 131_072), (1, 1)),  # few tiles, and a long K
    ((32, 4096), (32, 2048), (32, 2048), (2, 128)),
    ((32, 32768), (16, 2048), (16, 2048), (1, 1)),
)
MOST_PRODUCTS, MOST_ELEMENTS = 6e11, 3e8
# How many candidates are timed: those with the lowest estimates, and then those that are lowest after adding noise.
BEST, OTHERS, NOISE = 8, 24, 0.1

CONTEXT = multiprocessing.get_context("spawn")


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    b_stride: int  # a packed filter's rows start on lines, whatever K is

    def problem(self) -> Problem:
        return Problem.of(*self[:4], 2, (2 * self.k, 2 * self.b_stride, 2 * self.n))

    def contest(self) -> GemmContest:
        contest = GemmContest(GemmWorkload("fit", *self[:4]))
        rows = torch.nn.functional.pad(contest.inputs.arrays[1].mT, (0, self.b_stride - self.k))
        contest.inputs.arrays[1] = rows[..., : self.k].mT
        return contest


class Candidate(NamedTuple):
    estimate: float
    name: str
    choice: Choice
    schedule: Schedule


def draw(generator: random.Random, ranges: Sequence[tuple[int, int]]) -> Shape:
    """Half have rows that start on whole lines, as most models' do."""
    while True:
        m, n, k, batch = (round(low * (high / low) ** generator.random()) for low, high in ranges)
        step = generator.choice((8, 8, 64, 256))
        n, k = (round(x / 8) * 8 if x < step else round(x / step) * step for x in (n, k))
        m = round(m / step) * step if 8 < step < m else m
        if batch * m * n * k <= MOST_PRODUCTS and batch * (m * k + n * k + m * n) <= MOST_ELEMENTS:
            return Shape(m, n, k, batch, round_up(k, 64) if m > n and generator.random() < 0.4 else k)


@functools.cache
def designs(arch: str) -> dict[str, Design]:
    types, layout = Types(Format.of("bf16", "bf16"), "bf16", "acc", ()), (("a", "row"), ("b", "col"))
    request = GemmRequest("gemm", types, layout, None, Usable(("row",), ("col",)))
    return {x.kernel.name: x for x in OPERATIONS["gemm"].candidates(request, arch, driver.device(0).sms)}


@functools.cache
def library(arch: str, name: str) -> Library:
    return Library(Resolver(only=designs(arch)[name]), compile=True, cache_dir=None, repack="error")


def candidates(problem: Problem, pool: dict[str, Design]) -> list[Candidate]:
    device, found = driver.device(0), {}
    for name, design in pool.items():
        spec, tiling = spec_of(design.kernel), tiling_of(design.kernel)
        workers = cost.likely_workers(device.sms, tiling, device)
        for choice in CHOICES if spec.schedule == "auto" else [("data_parallel", None)]:
            estimate, schedule = cost.best_schedule(problem, tiling, device, workers, choice)
            found[name, schedule] = Candidate(estimate, name, choice, schedule)
    ranked = sorted(found.values(), key=lambda x: x.estimate)
    noise = functools.partial(random.Random(problem.m).lognormvariate, 0, NOISE)
    return ranked[:BEST] + sorted(ranked[BEST:], key=lambda x: x.estimate * noise())[:OTHERS]


class Timer:
    """What each process runs."""

    def __init__(self, arch: str, barrier: Barrier, lock: Lock, output: Path) -> None:
        self.arch, self.barrier, self.lock, self.output = arch, barrier, lock, output

    def __call__(self, shapes: Sequence[Shape]) -> None:
        for shape in shapes:
            lines = [json.dumps(record) + "\n" for record in self.records(shape)]
            with self.lock, self.output.open("a") as output:
                output.writelines(lines)
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        torch.cuda.synchronize()
        self.barrier.wait()
        with self.lock:
            yield
        self.barrier.wait()

    def records(self, shape: Shape) -> Iterator[dict[str, Any]]:
        def call(candidate: Candidate, index: int) -> None:
            kind, splits = candidate.choice
            sets[index].inputs.run(library(self.arch, candidate.name).gemm, schedule=kind, splits=splits)

        problem, sets = shape.problem(), timing.rotation(shape.contest)
        chosen, peers = candidates(problem, designs(self.arch)), [x.peers()["cublas"] for x in sets]
        calls: list[timing.Call] = [lambda index: peers[index](), *(functools.partial(call, x) for x in chosen)]
        peer_us, *times = timing.microseconds(calls, len(sets), 4 * chosen[0].estimate, rounds=3, alone=self.alone)
        for x, us in zip(chosen, times, strict=True):
            tiling = tiling_of(designs(self.arch)[x.name].kernel)
            yield {"problem": problem, "tiling": tiling, "schedule": x.schedule, "us": us, "peer_us": peer_us}


def together(work: Callable[[Any], object], shares: Sequence[Any]) -> None:
    """Each share has a process. If one fails we exit, which ends the others: they would wait for it for ever."""
    running = [CONTEXT.Process(target=work, args=[share], daemon=True) for share in shares]
    for process in running:
        process.start()
    while running:
        ready = wait([process.sentinel for process in running])
        ended = next(process for process in running if process.sentinel in ready)
        ended.join()
        if ended.exitcode:
            sys.exit(f"A timing process ended with status {ended.exitcode}.")
        running.remove(ended)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for the device, and one for each time")
    parser.add_argument("--arch", help="the default is the GPU's own")
    parser.add_argument("--shapes", type=int, default=420, help="rounded down to a multiple of the processes")
    parser.add_argument("--processes", type=int, default=14)
    parser.add_argument("--seed", type=int, default=1)
    arguments, device = parser.parse_args(), driver.device(0)
    generator, count, arch = random.Random(arguments.seed), arguments.processes, arguments.arch or device.arch
    rounds = [
        [draw(generator, RANGES[x % len(RANGES)]) for _ in range(count)] for x in range(arguments.shapes // count)
    ]
    list(compile_all([render(design) for design in designs(arch).values()]))
    with arguments.output.open("x") as output:
        print(json.dumps(device), file=output)
    together(Timer(arch, CONTEXT.Barrier(count), CONTEXT.Lock(), arguments.output), [*zip(*rounds, strict=True)])


if __name__ == "__main__":
    main()
