"""The kernels that have no config: each serves every dtype, and `emit` adds those that a bundle's operations need."""

import functools

from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.ops.pad_channels import AXES

from ..render import Design, Signature

_REPACK_AXES = ("row", "column", "batch0", "batch1", "batch2")


@functools.cache
def repack(arch: str) -> Design:
    signature = Signature().scalars("int32", "element_bytes").line()
    signature.scalars("int32", *(f"{axis}_extent" for axis in _REPACK_AXES)).line()
    for side, target in (("source", "const void"), ("target", "void")):
        strides = [f"{side}_{axis}_stride" for axis in _REPACK_AXES]
        signature.pointer(side, target).scalars("int64", *strides[:2]).line().scalars("int64", *strides[2:]).line()
    return _design("repack", arch, 256, signature)


@functools.cache
def pad_channels(arch: str) -> Design:
    signature = Signature().pointer("source", "const void").scalars("int32", "source_type")
    signature.pointer("target", "void").scalars("int32", "target_type").line()
    signature.scalars("int32", "channels", "padded").scalars("int64", "channel_stride").line()
    for axis in range(AXES):
        signature.scalars("int32", f"extent{axis}").scalars("int64", f"source_stride{axis}", f"target_stride{axis}")
        signature.line()
    return _design("pad_channels", arch, 256, signature)


@functools.cache
def route(arch: str) -> Design:
    signature = Signature().pointer("indices", "const void").scalars("int32", "wide", "columns")
    signature.scalars("int64", "row_stride", "column_stride").line()
    signature.scalars("int32", "rows", "repeats", "groups").pointer("order", "int").line()
    for index in range(2):
        signature.pointer(f"table{index}", "Band").pointer(f"entries{index}", "int").scalars("int32", f"height{index}")
    return _design("route", arch, 1024, signature)


@functools.cache
def combine(arch: str) -> Design:
    signature = Signature()
    for name in ("results", "weights", "out"):
        signature.pointer(name, "void").scalars("int32", f"{name}_type")
        signature.scalars("int64", f"{name}_row_stride", f"{name}_column_stride").line()
    return _design("combine", arch, 256, signature.scalars("int32", "out_aligned", "tokens", "picks", "columns"))


@functools.cache
def quantize(arch: str) -> Design:
    signature = Signature().pointer("w", "const void").scalars("int32", "type", "matrices", "rows", "columns").line()
    signature.scalars("int64", "matrix_stride", "row_stride", "column_stride").line()
    signature.pointer("factors", "void").scalars("int32", "pitch", "groups", "group_size").line()
    return _design(
        "quantize", arch, 256, signature.pointer("words", "unsigned").scalars("int32", "slabs", "bits", "width")
    )


@functools.cache
def reorder(arch: str) -> Design:
    signature = Signature().pointer("sources", "const int").pointer("source", "const void")
    signature.scalars("int64", "source_stride").scalars("int32", "picks", "repeats").line()
    signature.pointer("table", "const Band").pointer("entries", "const int")
    signature.scalars("int32", "height", "rows", "span", "count").line()
    signature.pointer("orders", "const int").scalars("int32", "depth").pointer("target", "unsigned short")
    return _design("reorder", arch, 256, signature.scalars("int64", "target_stride"))


ALL = {make.__name__: make for make in (repack, pad_channels, route, combine, quantize, reorder)}


def _design(op: str, arch: str, threads: int, signature: Signature) -> Design:
    name = f"{op}_{arch}"
    entry = Entry(name, threads, 1, 0, tuple(signature.parameters))
    return Design(Kernel(name, name, op, arch, {}, entry, f"{op}.cu.j2"), signature.lines, {})
