"""The helper kernel that pads channels."""

import functools

from runtime.manifest import Entry, Kernel
from runtime.ops.pad_channels import AXES

from ..render import Design, Signature

THREADS = 256


@functools.cache
def design(arch: str) -> Design:
    signature = Signature().pointer("source", "const void").scalars("int32", "source_type")
    signature.pointer("target", "void").scalars("int32", "target_type").line()
    signature.scalars("int32", "channels", "padded").scalars("int64", "channel_stride").line()
    for axis in range(AXES):
        signature.scalars("int32", f"extent{axis}").scalars("int64", f"source_stride{axis}", f"target_stride{axis}")
        signature.line()
    name = f"pad_channels_{arch}"
    entry = Entry(name, THREADS, 1, 0, tuple(signature.parameters))
    return Design(Kernel(name, name, "pad_channels", arch, {}, entry), "pad_channels.cu.j2", signature.lines, {})
