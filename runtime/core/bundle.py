"""Reads a bundle: a folder of sources, headers, cubins and a manifest."""

from pathlib import Path

from . import cubins, manifest
from .errors import BundleError
from .files import read_if_present
from .manifest import Entry, Kernel, sha256
from .program import Binary, Program, program_digest

MANIFEST = "manifest.json"
CUBINS = "cubin"
# A whole new bundle, waiting to be copied into place. While it exists, it is the bundle.
PENDING = ".codegen-pending"


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._read(MANIFEST)
        if text is None and path.is_file():
            raise BundleError(f"{path} is not a bundle: that is the folder that `codegen emit` writes, as generated.")
        if text is None:
            raise BundleError(f"{path} is not a bundle: it has no {MANIFEST}. Run `codegen emit --out {path}`.")
        self._text = text
        self.manifest = manifest.loads(text, str(path / MANIFEST))
        self.kernels = self.manifest.kernels
        for kernel in self.kernels:
            if not _is_launchable(kernel.launch):
                raise manifest.damaged(kernel)
        self._header_paths = [file for file in self.manifest.files if file.startswith("include/")]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Bundle, (self.path,)

    def built(self, kernel: Kernel) -> Binary | None:
        """The bundle's own cubin, unless a file that went into it has been edited. Those files may be absent."""

        def current(file: str) -> str:
            data = self._read(file)
            return self.manifest.files[file] if data is None else sha256(self._as_written(file, data))

        headers = {file: current(file) for file in self._header_paths}
        key = program_digest(kernel.arch, current(kernel.source_file), headers)
        # A pending bundle that `emit` wrote has no cubins, and those of its unchanged kernels are still good.
        binary = cubins.read(self.path / PENDING / CUBINS, kernel.name, key)
        binary = binary or cubins.read(self.path / CUBINS, kernel.name, key)
        self._check_unchanged()
        return binary

    def program(self, kernel: Kernel) -> Program:
        headers = {file: self._require(file) for file in self._header_paths}
        program = Program(
            kernel.name, kernel.arch, self._require(kernel.source_file), headers, template=kernel.template
        )
        self._check_unchanged()
        return program

    def _root(self) -> Path:
        return self.path / PENDING if (self.path / PENDING / MANIFEST).is_file() else self.path

    def _read(self, file: str) -> bytes | None:
        try:
            return read_if_present(self._root() / file) or read_if_present(self.path / file)
        except OSError as error:
            raise BundleError(f"cannot read {self.path / file}: {error.strerror}.") from None
        except ValueError as error:
            raise BundleError(f"{str(self.path)!r} is not a path: {error}.") from None

    def _require(self, file: str) -> bytes:
        data = self._read(file)
        if data is None:
            raise BundleError(f"{self.path} lacks {file}. Run `codegen emit` to write it.")
        return self._as_written(file, data)

    def _as_written(self, file: str, data: bytes) -> bytes:
        return manifest.as_written(data, self.manifest.files[file])

    def _check_unchanged(self) -> None:
        """A new source must never be launched with the old manifest's parameters."""
        if self._read(MANIFEST) != self._text:
            raise BundleError(f"{self.path} has been emitted again since it was opened. Load it again.")


def _is_launchable(entry: Entry) -> bool:
    """Plans divide by these numbers, and the driver takes them in 32 bits."""
    sides = [side for parameter in entry.parameters for side in parameter.box or ()]
    return all(0 < x < 2**31 for x in (entry.block, entry.cluster, *sides)) and 0 <= entry.shared_bytes < 2**31
