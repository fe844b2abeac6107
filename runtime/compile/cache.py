"""The compile cache, which any number of threads and processes may share."""

import contextlib
import os
import time
import warnings
from pathlib import Path

from ..core import cubins
from ..core.errors import ArgumentError, CompileError, log
from ..core.files import write_atomically
from ..core.program import Binary, Program
from . import eviction, toolchain

ENVIRONMENT = "CUTLASS_CODEGEN_CACHE"
LOCK_SECONDS = 600.0  # a killed builder's lock goes with it; this bounds the wait for one that is only stopped


def default_folder() -> Path | None:
    """None for a user with no home."""
    if chosen := os.environ.get(ENVIRONMENT):
        return Path(os.path.expanduser(chosen))  # a Dockerfile or a unit file leaves "~" as it is
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("cutlass-codegen")
    except (RuntimeError, KeyError):
        return None
    return folder if folder.is_absolute() else None


def lookup(program: Program, folder: Path | None = None) -> Binary | None:
    key = toolchain.cache_key(program)
    folder = folder or default_folder()
    return _read(folder, key) if folder else None


def store(program: Program, binary: Binary, folder: Path | None = None) -> None:
    """For what was compiled elsewhere."""
    key = toolchain.cache_key(program)
    with contextlib.suppress(OSError):
        if folder := folder or default_folder():
            cubins.write(folder, key, key, binary)
            _make_room(folder, key)


def compile_cached(program: Program, folder: Path | None = None) -> Binary:
    """Compiles unless the cache has the result. A cache that cannot be used costs a warning, never the call."""
    key = toolchain.cache_key(program)  # first, because where there is no compiler it says what to install
    import filelock

    folder = folder or default_folder()
    if folder is None:
        _warn(program, "there is no home folder")
        return _compile(program)
    if binary := _read(folder, key):
        return binary
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / f"{key}.lock", timeout=LOCK_SECONDS))
        except OSError as error:
            _warn(program, str(error))
            return _compile(program)
        if binary := cubins.read(folder, key, key):
            return binary
        stack.callback(_make_room, folder, key)
        binary = _compile(program, folder / f"{key}.log")
        try:
            cubins.write(folder, key, key, binary)
        except OSError as error:
            _warn(program, str(error))
        return binary


def _read(folder: Path, key: str) -> Binary | None:
    if binary := cubins.read(folder, key, key):
        eviction.note_use(folder, key)
    return binary


def _make_room(folder: Path, newest: str) -> None:
    try:
        eviction.shrink(folder, eviction.limit(), newest)
    except (ArgumentError, OSError) as error:
        warnings.warn(f"the compile cache is not kept within its limit: {error}", RuntimeWarning, stacklevel=2)


def _compile(program: Program, log_file: Path | None = None) -> Binary:
    log.info("%s is not in the cache; compiling it", program.name)
    start = time.perf_counter()
    try:
        binary = toolchain.compile_program(program)
    except CompileError as error:
        with contextlib.suppress(OSError):
            if log_file:
                write_atomically(log_file, error.log.encode())
                raise CompileError(f"{error}\n  The whole log is in {log_file}.", error.log) from None
        raise
    log.info("compiled %s in %.1f s", program.name, time.perf_counter() - start)
    return binary


def _warn(program: Program, reason: str) -> None:
    warnings.warn(
        f"kernel '{program.name}' is compiled in memory and not cached: {reason}."
        f" Set {ENVIRONMENT} or cache_dir= to a folder that can be written.",
        RuntimeWarning,
        stacklevel=2,
    )
