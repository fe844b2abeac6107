"""Compiles many programs at once, in processes, because NVRTC's front end runs one thread at a time."""

import dataclasses
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from cutlass_codegen.runtime import CompileError, ToolchainError
from cutlass_codegen.runtime.compile import cache, toolchain
from cutlass_codegen.runtime.core.program import Binary, Program

from . import cluster, processes
from .progress import track

RETRIES = 3
MIN_USES = 3  # of a precompiled header, that repay the time to write it
MAX_PRECOMPILED = 2


class Outcome(NamedTuple):
    program: Program
    binary: Binary | None
    ptx: str | None = None
    error: str = ""
    log: str = ""


def compile_all(
    programs: Sequence[Program],
    jobs: int | None = None,
    ptx: bool = False,
    cache_dir: Path | None = None,
    ray: str | None = None,
) -> Iterator[Outcome]:
    """Yields each as it finishes. A program that does not compile costs only itself."""
    missing = []
    for program in programs:
        if not ptx and (binary := cache.lookup(program, cache_dir)):
            yield Outcome(program, binary)
        else:
            missing.append(program)
    if ray:
        yield from _on_cluster(ray, missing, ptx, cache_dir)
        return
    workers = min(jobs or len(os.sched_getaffinity(0)), len(missing))
    with tempfile.TemporaryDirectory(prefix="codegen-") as folder:
        missing = _sharing_headers(missing, workers, Path(folder))
        if workers <= 1:
            yield from (_compile(program, ptx, cache_dir) for program in missing)
        else:
            yield from _in_processes(workers, missing, ptx, cache_dir)


def compile_apart(programs: Sequence[Program], cache_dir: Path | None) -> list[Binary | None]:
    """For a user's process, whose main module each of a pool's workers would run again. So a child has the pool."""
    found = {x.name: cache.lookup(x, cache_dir) for x in programs}
    if len(missing := [x for x in programs if not found[x.name]]) > 1:
        with tempfile.TemporaryDirectory(prefix="codegen-") as folder:
            (exchange := Path(folder) / "programs").write_bytes(pickle.dumps((missing, cache_dir)))
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            if subprocess.run([sys.executable, "-m", __name__, exchange], env=environment, check=False).returncode == 0:
                found |= pickle.loads(exchange.read_bytes())
    return [found[x.name] for x in programs]


def _sharing_headers(programs: Sequence[Program], workers: int, folder: Path) -> list[Program]:
    """Gives a precompiled header to those that start alike, if each worker will use it enough and the disk has room."""
    alike: dict[object, list[Program]] = {}
    for program in programs:
        includes = re.findall(rb"^#include .*", program.source, re.MULTILINE)
        headers = tuple(program.headers.items())  # NVRTC would not notice that these differ
        alike.setdefault((program.arch, program.flags, *includes, headers), []).append(program)
    room = shutil.disk_usage(folder).free // (2 * max(workers, 1) * toolchain.PRECOMPILED_BYTES)
    return [
        dataclasses.replace(program, precompiled=folder / str(index))
        if index < min(room, MAX_PRECOMPILED) and len(group) >= MIN_USES * workers
        else program
        for index, group in enumerate(sorted(alike.values(), key=len, reverse=True))
        for program in group
    ]


def _in_processes(workers: int, missing: Sequence[Program], ptx: bool, cache_dir: Path | None) -> Iterator[Outcome]:
    pool = processes.Pool(workers)
    try:
        for future in as_completed([pool.submit(_compile, program, ptx, cache_dir) for program in missing]):
            yield future.result()
    except BrokenProcessPool:
        raise ToolchainError("a compiler process died, perhaps for lack of memory. Try fewer --jobs.") from None
    finally:
        pool.kill()


def _on_cluster(address: str, programs: Sequence[Program], ptx: bool, cache_dir: Path | None) -> Iterator[Outcome]:
    """Ray runs a task again if its worker dies. The results also go into this machine's cache."""
    ray = cluster.connect(address)
    task = ray.remote(num_cpus=1, max_retries=RETRIES)(_compile_alike)
    pending = {task.remote(program, ptx, toolchain.cache_key(program)): program for program in programs}
    try:
        while pending:
            (done,), _ = ray.wait(list(pending))
            program = pending.pop(done)
            try:
                outcome: Outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = Outcome(
                    program, None, error=f"kernel '{program.name}' was not compiled: {getattr(error, 'cause', error)}"
                )
            if outcome.binary:
                cache.store(program, outcome.binary, cache_dir)
            yield outcome
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


def _compile_alike(program: Program, ptx: bool, key: str) -> Outcome:
    if toolchain.cache_key(program) != key:
        raise ToolchainError("a node of the cluster has another NVRTC or other headers than this machine.")
    return _compile(program, ptx, None)


def _compile(program: Program, ptx: bool, cache_dir: Path | None) -> Outcome:
    try:
        binary = cache.compile_cached(program, cache_dir)
        return Outcome(program, binary, toolchain.compile_ptx(program) if ptx else None)
    except CompileError as error:
        return Outcome(program, None, error=str(error), log=error.log)


if __name__ == "__main__":  # for `compile_apart`
    with processes.exiting_on_signals():
        exchange = Path(sys.argv[1])
        given, folder = pickle.loads(exchange.read_bytes())
        outcomes = track(compile_all(given, cache_dir=folder), "Compiling", len(given))
        exchange.write_bytes(pickle.dumps({x.program.name: x.binary for x in outcomes}))
