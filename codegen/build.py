"""Compiles many programs at once, in processes, because NVRTC's front end runs one thread at a time."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from runtime import CompileError, ToolchainError, cache, toolchain
from runtime.toolchain import Binary, Program


class Outcome(NamedTuple):
    program: Program
    binary: Binary | None
    ptx: str | None = None
    error: str = ""
    log: str = ""


def compile_all(
    programs: Sequence[Program], jobs: int | None = None, ptx: bool = False, cache_dir: Path | None = None
) -> Iterator[Outcome]:
    """Yields each as it finishes. A program that does not compile costs only itself."""
    missing = []
    for program in programs:
        if not ptx and (binary := cache.lookup(program, cache_dir)):
            yield Outcome(program, binary)
        else:
            missing.append(program)
    workers = min(jobs or len(os.sched_getaffinity(0)), len(missing))
    if workers <= 1:
        yield from (_compile(program, ptx, cache_dir) for program in missing)
        return
    pool = ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn"))
    try:
        for future in as_completed([pool.submit(_compile, program, ptx, cache_dir) for program in missing]):
            yield future.result()
    except BrokenProcessPool:
        raise ToolchainError("a compiler process died, perhaps for lack of memory. Try fewer --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(program: Program, ptx: bool, cache_dir: Path | None) -> Outcome:
    try:
        binary = cache.compile_cached(program, cache_dir)
        return Outcome(program, binary, toolchain.compile_ptx(program) if ptx else None)
    except CompileError as error:
        return Outcome(program, None, error=str(error), log=error.log)
