"""Times the JIT's pool of bf16 GEMM kernels under several schedules, on random shapes, for `fit_cost_model.py`."""

import argparse
import functools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cutlass_codegen.bench import timing
from cutlass_codegen.build import compile_all
from cutlass_codegen.errors import RuleError
from cutlass_codegen.ops.gemm import config as gemm
from cutlass_codegen.ops.gemm.bench import GemmContest
from cutlass_codegen.ops.gemm.workloads import GemmWorkload
from cutlass_codegen.render import Design, render
from cutlass_codegen.resolver import Resolver
from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.schedule import Choice, Problem, Schedule
from cutlass_codegen.runtime.product.spec import spec_of, tiling_of
from cutlass_codegen.targets import target_for

CHOICES: list[Choice] = [("auto", None), ("data_parallel", None), ("stream_k", None)]
CHOICES += [("split_k", splits) for splits in (2, 4, 12)]
RANGES = ((8, 8192), (128, 8192), (128, 16384))  # of M, N and K
HOPELESS = 2.0  # times the lowest estimate for a shape, above which a schedule is not timed


def designs(arch: str) -> Iterator[Design]:
    """Without wide clusters, for which only the driver knows how many run at once."""
    _, pool = target_for(arch).pool(Format.of("bf16", "bf16"), "col", False, gemm.POOL)
    for index, choices in enumerate(pool):
        keys = {"name": f"pool_{index}", "op": "gemm", "dtype": "bf16", "arch": arch, **choices._asdict()}
        try:
            if math.prod(choices.cluster) <= 2:
                yield gemm.design(gemm.Config.model_validate(keys), "pool")
        except RuleError:  # it does not fit this architecture
            continue


def candidates(problem: Problem, pool: list[Design]) -> list[tuple[Design, Choice, Schedule, float]]:
    device, found = driver.device(0), {}
    for design in pool:
        spec, tiling = spec_of(design.kernel), tiling_of(design.kernel)
        workers = cost.likely_workers(device.sms, tiling, device)
        for choice in CHOICES if spec.schedule == "auto" else [("data_parallel", None)]:
            estimate, schedule = cost.best_schedule(problem, tiling, device, workers, choice)
            found[design.kernel.name, schedule] = design, choice, schedule, estimate
    lowest = min(estimate for *_, estimate in found.values())
    return [x for x in found.values() if x[-1] < HOPELESS * lowest]


def records(m: int, n: int, k: int, pool: list[Design], libraries: dict[str, Library]) -> Iterator[dict[str, Any]]:
    def call(design: Design, choice: Choice, index: int) -> None:
        sets[index].inputs.run(libraries[design.kernel.name].gemm, schedule=choice[0], splits=choice[1])

    problem = Problem.of(m, n, k, 1, 2, (2 * k, 2 * k, 2 * n))
    sets = timing.rotation(lambda: GemmContest(GemmWorkload("fit", m, n, k)))
    chosen = candidates(problem, pool)
    calls = [functools.partial(call, design, choice) for design, choice, *_ in chosen]
    times = timing.microseconds(calls, len(sets), 2 * chosen[0][-1], rounds=4)
    for (design, _, schedule, _), us in zip(chosen, times, strict=True):
        yield {"problem": problem, "tiling": tiling_of(design.kernel), "schedule": schedule, "us": us}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for the device, and one for each time")
    parser.add_argument("--arch", help="the default is the GPU's own")
    parser.add_argument("--shapes", type=int, default=240)
    parser.add_argument("--seed", type=int, default=1)
    arguments, device = parser.parse_args(), driver.device(0)
    generator = random.Random(arguments.seed)
    pool = list(designs(arguments.arch or device.arch))
    list(compile_all([render(design) for design in pool]))
    libraries = {x.kernel.name: Library(Resolver(only=x), compile=True, cache_dir=None, repack="error") for x in pool}
    with arguments.output.open("x", buffering=1) as output:
        print(json.dumps(device), file=output)
        for _ in range(arguments.shapes):
            m, n, k = (8 * round(low * (high / low) ** generator.random() / 8) for low, high in RANGES)
            for record in records(m, n, k, pool, libraries):
                print(json.dumps(record), file=output)


if __name__ == "__main__":
    main()
