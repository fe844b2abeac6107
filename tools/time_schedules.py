"""Times the JIT's bf16 GEMM kernels under several schedules, on random shapes, for `fit_cost_model.py`.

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
from cutlass_codegen.runtime.ops.gemm.choose import GemmRequest
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.choose import Usable
from cutlass_codegen.runtime.product.schedule import Choice, Problem, Schedule
from cutlass_codegen.runtime.product.spec import Types, spec_of, tiling_of

CHOICES: list[Choice] = [("auto", None), ("data_parallel", None), ("stream_k", None)]
CHOICES += [("split_k", splits) for splits in (2, 4, 12)]
# The ranges of M, N and K, which are drawn from in turn: general, with few rows, small, and tall.
RANGES = (
    ((128, 8192), (128, 8192), (128, 16384)),
    ((1, 256), (128, 32768), (256, 16384)),
    ((1, 4096), (8, 2048), (8, 2048)),
    ((128, 8192), (128, 8192), (128, 8192)),
    ((4096, 400_000), (16, 1024), (16, 1024)),
)
HOPELESS = 1.7  # times the lowest estimate for a shape, above which a schedule is not timed
BEST, OTHERS = 20, 20  # how many of the rest are timed: each skeleton's lowest estimates, and some at random

CONTEXT = multiprocessing.get_context("spawn")

Shape = tuple[int, int, int]


class Candidate(NamedTuple):
    estimate: float
    name: str
    choice: Choice
    schedule: Schedule


def draw(generator: random.Random, ranges: Sequence[tuple[int, int]]) -> Shape:
    """Half have rows that start on whole lines, as most models' do."""
    m, *rest = (low * (high / low) ** generator.random() for low, high in ranges)
    step = generator.choice((8, 64))
    n, k = (round(x / 8) * 8 if x < step else round(x / step) * step for x in rest)
    return round(m), n, k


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
    hopeful = [x for x in ranked if x.estimate < HOPELESS * ranked[0].estimate]
    skeletons = ([x for x in hopeful if pool[x.name].kernel.skeleton == name] for name in cost.MODELS)
    best = sorted((x for alike in skeletons for x in alike[:BEST]), key=lambda x: x.estimate)
    rest = [x for x in hopeful if x not in best]
    return best + random.Random(problem.m).sample(rest, min(OTHERS, len(rest)))


class Timer:
    """What each process runs."""

    def __init__(self, arch: str, barrier: Barrier, lock: Lock, output: Path) -> None:
        self.arch, self.barrier, self.lock, self.output = arch, barrier, lock, output

    def __call__(self, shapes: Sequence[Shape]) -> None:
        for shape in shapes:
            lines = [json.dumps(record) + "\n" for record in self.records(*shape)]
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

    def records(self, m: int, n: int, k: int) -> Iterator[dict[str, Any]]:
        def call(candidate: Candidate, index: int) -> None:
            kind, splits = candidate.choice
            sets[index].inputs.run(library(self.arch, candidate.name).gemm, schedule=kind, splits=splits)

        problem = Problem.of(m, n, k, 1, 2, (2 * k, 2 * k, 2 * n))
        sets = timing.rotation(lambda: GemmContest(GemmWorkload("fit", m, n, k)))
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
