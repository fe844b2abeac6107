"""Keeps the compile cache within its size. It touches only files that have the names of the cache's own."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..core.errors import ArgumentError

ENVIRONMENT = "CUTLASS_CODEGEN_CACHE_MB"
DEFAULT_MEGABYTES = 1000
_OURS = re.compile(r"\.?([0-9a-f]{64})\.(?:cubin|json|log|lock)(?:\.[0-9.]+\.tmp)?")


class Entry(NamedTuple):
    used: float  # when it was last written or read
    key: str
    size: int
    files: tuple[str, ...]


def limit() -> int:
    """In bytes."""
    given = os.environ.get(ENVIRONMENT, "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"0*[1-9][0-9]{0,11}", given):
        raise ArgumentError(f"{ENVIRONMENT} must be a whole number of megabytes, 1 or more, not {given[:40]!r}.")
    return int(given) * 10**6


def note_use(folder: Path, key: str) -> None:
    """In the time of last change, because many file systems keep no time of last access."""
    with contextlib.suppress(OSError):
        os.utime(folder / f"{key}.json")


def entries(folder: Path) -> list[Entry]:
    """The least recently used first."""
    found: dict[str, dict[str, os.stat_result]] = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if (ours := _OURS.fullmatch(file.name)) and file.is_file():
                with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                    status = file.stat()
                    found.setdefault(ours[1], {})[file.name] = status
    return sorted(
        Entry(max(x.st_mtime for x in own.values()), key, sum(x.st_size for x in own.values()), tuple(own))
        for key, own in found.items()
    )


def shrink(folder: Path, size: int, keep: str) -> None:
    """Removes the least recently used entries but `keep`, until `size` bytes hold the rest."""
    oldest_first = entries(folder)
    excess = sum(entry.size for entry in oldest_first) - size
    for entry in oldest_first:
        if excess > 0 and entry.key != keep and remove(folder, entry):
            excess -= entry.size


def remove(folder: Path, entry: Entry) -> bool:
    """False for one that is being compiled, which stays. A reader that loses its entry midway compiles it again."""
    import filelock

    lock = folder / f"{entry.key}.lock"
    try:
        with filelock.FileLock(lock, timeout=0):
            for file in (*entry.files, lock.name):
                (folder / file).unlink(missing_ok=True)
    except filelock.Timeout:
        return False
    return True
