"""What goes into a cubin, and what comes out of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .manifest import sha256


@dataclass(frozen=True)
class Program:
    """All of our own that goes into one cubin."""

    name: str
    arch: str
    source: bytes
    headers: Mapping[str, bytes]  # by their path in the bundle
    flags: tuple[str, ...] = ()
    template: str = ""  # for errors
    # Where to keep the parsed form of its first #includes. Every program that shares the folder has the same headers.
    precompiled: Path | None = None

    @property
    def digest(self) -> str:
        return program_digest(self.arch, sha256(self.source), {path: sha256(x) for path, x in self.headers.items()})


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    spill_bytes: int
    serialized: bool  # ptxas could not overlap the wgmma instructions
    cuda: int = 13  # the major version of its compiler, which the driver must support


def program_digest(arch: str, source: str, headers: Mapping[str, str]) -> str:
    """Identifies a program by the hashes of its files."""
    return sha256(repr((arch, source, sorted(headers.items()))).encode())
