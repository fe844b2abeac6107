"""Generates CUTLASS kernels from a config, or on demand. Importing this package starts no CUDA."""

import os

from cutlass_codegen import runtime
from cutlass_codegen.runtime import aliases
from cutlass_codegen.runtime.library import RepackPolicy

if __name__ == "codegen":  # a clone is on the path, and this folder was found by its own name
    aliases.install(__name__, "cutlass_codegen")

__all__ = ["jit"]


def jit(
    *,
    arch: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    repack: RepackPolicy = "allow",
    background: bool = False,
    invariant: bool = False,
) -> runtime.Library:
    """A library that generates and compiles whichever kernel a call needs, for its device unless `arch` is given.

    With `background`, a call does not wait for its best kernel if one that has been compiled can serve it.
    With `invariant`, a row's bits do not depend on the rest of its batch, nor a query's on whether it is decoded.
    """
    from .config import fields
    from .resolver import Resolver

    try:
        resolver = Resolver(None if arch is None else fields.arch(arch))
    except ValueError as error:
        raise runtime.ArgumentError(f"arch: {error}") from None
    return runtime.Library(
        resolver, compile=True, cache_dir=cache_dir, repack=repack, background=background, invariant=invariant
    )
