"""A library of kernels that have been designed already, with no bundle on disk and no compiler."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.core.program import Binary, Program
from cutlass_codegen.runtime.library import Library

from .errors import CheckError


class Built(NamedTuple):
    kernel: Kernel
    binary: Binary | None = None  # without one, its calls can only be planned


class _Catalog:
    def __init__(self, kernels: Sequence[Built]) -> None:
        self._binaries = dict(kernels)
        self.kernels = list(self._binaries)

    def built(self, kernel: Kernel) -> Binary | None:
        return self._binaries[kernel]

    def program(self, kernel: Kernel) -> Program:
        raise CheckError(f"kernel '{kernel.name}' was not compiled.")


def library_of(kernels: Sequence[Built]) -> Library:
    return Library(_Catalog(kernels), compile=False, cache_dir=None, repack="allow")
