"""Generates CUTLASS kernels from a config, or on demand. Importing this package starts no CUDA."""

import os

import runtime
from runtime.library import RepackPolicy

__all__ = ["jit"]


def jit(*, cache_dir: str | os.PathLike[str] | None = None, repack: RepackPolicy = "allow") -> runtime.Library:
    """A library that generates and compiles whichever kernel a call needs."""
    from .resolver import Resolver

    return runtime.Library(Resolver(), compile=True, cache_dir=cache_dir, repack=repack)
