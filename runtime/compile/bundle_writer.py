"""Replaces the bundle in a folder, all or nothing, and touches nothing else there.

The new bundle is first written whole to a staging folder. One rename makes that the pending bundle, which
readers prefer. Its files are then copied into place, and a writer that finds it left behind finishes that first.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..core import cubins, manifest
from ..core.bundle import CUBINS, MANIFEST, PENDING
from ..core.errors import BundleError
from ..core.files import read_if_present, write_atomically
from ..core.manifest import Kernel, Manifest, sha256
from ..core.program import Binary, Program

STAGING = f"{PENDING}.tmp"


def contents(kernels: Sequence[tuple[Kernel, Program]], binaries: Mapping[str, Binary]) -> dict[str, bytes]:
    """Every file of a bundle, by its path."""
    files = {kernel.source_file: program.source for kernel, program in kernels}
    for headers in {id(program.headers): program.headers for _, program in kernels}.values():
        files.update(headers)
    hashes = {path: sha256(data) for path, data in files.items()}
    for kernel, program in kernels:
        if binary := binaries.get(kernel.name):
            files |= {f"{CUBINS}/{file}": x for file, x in cubins.encode(kernel.name, program.digest, binary).items()}
    files[MANIFEST] = Manifest(tuple(kernel for kernel, _ in kernels), hashes).dumps().encode()
    return files


def write(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Returns where it kept the generated files that had been edited by hand."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _finish(folder)
            kept = _keep_edits(folder, files)
            _stage(folder, files)
            _finish(folder)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise BundleError(f"cannot write a bundle to {folder}: {error.strerror}{where}.") from None
    return kept


def stale(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """The sources that `write` would change or remove. Headers count through the manifest, if they are absent."""
    changed = [PENDING] if (folder / PENDING / MANIFEST).is_file() else []
    for path, data in files.items():
        present = read_if_present(folder / path)
        if present != data and not (present is None and path.startswith("include/")):
            changed.append(path)
    return changed + [path for path in _written(folder) if path not in files]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which leaves no lock file among the user's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _written(folder: Path) -> dict[str, str]:
    text = read_if_present(folder / MANIFEST)
    try:
        return {} if text is None else manifest.loads(text, str(folder / MANIFEST)).files
    except BundleError as error:
        raise BundleError(f"{error} It was left as it is: move it away, or choose another folder.") from None


def _keep_edits(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    written = _written(folder)
    edited = []
    for path in dict.fromkeys([*written, *files]):
        present = read_if_present(folder / path)
        ours = path == MANIFEST or (path.startswith(f"{CUBINS}/") and f"{Path(path).stem}.cu" in written)
        if ours or present in (None, files.get(path)):
            continue
        if path not in written:
            raise BundleError(f"{folder / path} is in the way, and is not ours. Move it, or choose another folder.")
        if present is not None and sha256(present) != written[path]:
            edited.append(path)
    kept = []
    for path in edited:
        names = (folder / f"{path}.edited{number or ''}" for number in itertools.count())
        kept.append(Path(shutil.copy(folder / path, next(name for name in names if not name.exists()))))
    return kept


def _stage(folder: Path, files: Mapping[str, bytes]) -> None:
    staging = folder / STAGING
    try:
        for parent in {os.path.dirname(path) for path in files}:
            (staging / parent).mkdir(parents=True, exist_ok=True)
        for path, data in files.items():
            (staging / path).write_bytes(data)
        staging.rename(folder / PENDING)
    finally:  # a full disk gets its space back
        shutil.rmtree(staging, ignore_errors=True)


def _finish(folder: Path) -> None:
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    pending = folder / PENDING
    if not (pending / MANIFEST).is_file():
        return
    for path in _written(folder):
        if not (pending / path).exists():
            (folder / path).unlink(missing_ok=True)
            for suffix in (".cubin", ".json", ".ptx", ".log") if path.endswith(".cu") else ():
                (folder / CUBINS / path).with_suffix(suffix).unlink(missing_ok=True)
    for file in sorted(pending.rglob("*"), key=lambda file: file == pending / MANIFEST):
        target = folder / file.relative_to(pending)
        if file.is_file() and read_if_present(target) != (data := file.read_bytes()):
            write_atomically(target, data, exclusive=True)
    pending.rename(folder / STAGING)
    shutil.rmtree(folder / STAGING)
