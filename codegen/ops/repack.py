"""The helper kernel that copies between strides."""

import functools

from runtime.manifest import Entry, Kernel

from ..render import Design, Signature

THREADS = 256
_AXES = ("row", "column", "batch0", "batch1", "batch2")


@functools.cache
def design(arch: str) -> Design:
    signature = Signature().scalars("int32", "element_bytes").line()
    signature.scalars("int32", *(f"{axis}_extent" for axis in _AXES)).line()
    for side, target in (("source", "const void"), ("target", "void")):
        strides = [f"{side}_{axis}_stride" for axis in _AXES]
        signature.pointer(side, target).scalars("int64", *strides[:2]).line().scalars("int64", *strides[2:]).line()
    name = f"repack_{arch}"
    entry = Entry(name, THREADS, 1, 0, tuple(signature.parameters))
    return Design(Kernel(name, name, "repack", arch, {}, entry), "repack.cu.j2", signature.lines, {})
