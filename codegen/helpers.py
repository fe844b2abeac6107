"""The kernels that have no config: each serves every dtype, and `emit` adds those that a bundle's operations need."""

import functools
from collections.abc import Callable

from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.helpers import pad_channels, reorder, repack, total, widen
from cutlass_codegen.runtime.ops.attention import bind as attention
from cutlass_codegen.runtime.ops.attention import masks
from cutlass_codegen.runtime.ops.attention_backward import bind as backward
from cutlass_codegen.runtime.ops.block_mask import packing
from cutlass_codegen.runtime.ops.grouped_gemm import route
from cutlass_codegen.runtime.ops.moe import plan as moe
from cutlass_codegen.runtime.ops.quantize import plan as quantize
from cutlass_codegen.runtime.ops.to_scaled import plan as to_scaled
from cutlass_codegen.runtime.product import nibbles, scales

from .abi import Signature
from .render import Design


def _repack() -> Signature:
    signature = Signature().add(repack.Extents)
    signature.add(repack.Source).add(repack.Strides, prefix="source", same_line=True)
    return signature.add(repack.Target).add(repack.Strides, prefix="target", same_line=True)


def _pad_channels() -> Signature:
    signature = Signature().add(pad_channels.Copy).add(pad_channels.Channels)
    for axis in range(pad_channels.AXES):
        signature.add(pad_channels.OuterAxis, prefix=str(axis))
    return signature


def _route() -> Signature:
    signature = Signature().add(route.Assignments).add(route.Sorting)
    return signature.add(route.TileTable, prefix="0").add(route.TileTable, prefix="1")


def _combine() -> Signature:
    signature = Signature()
    for name in ("results", "weights", "out"):
        signature.add(moe.Matrix, prefix=name)
    return signature.add(moe.Combining)


def _quantize() -> Signature:
    return Signature().add(quantize.Weights).add(quantize.Factors).add(quantize.Codes)


def _to_scaled() -> Signature:
    signature = Signature()
    for name in ("x", "values", "scales"):
        signature.add(to_scaled.Matrices, prefix=name)
    return signature.add(to_scaled.Blocks)


def _pack_mask() -> Signature:
    return Signature().add(packing.Booleans).add(packing.Words)


def _mark_keys() -> Signature:
    return Signature().add(masks.KeyLists).add(packing.Words)


def _list_blocks() -> Signature:
    return Signature().add(masks.Bits).add(masks.Lists).add(masks.Tiles)


def _reorder() -> Signature:
    return Signature().add(reorder.Rows).add(reorder.Owners).add(reorder.Orders)


def _sum_groups() -> Signature:
    signature = Signature().add(reorder.Rows).add(reorder.Owners).add(nibbles.Columns)
    return signature.add(scales.Scales, prefix="a").add(nibbles.Targets)


def _query_totals() -> Signature:
    signature = Signature()
    for name in ("out", "dout", "lse", "dlse", "dq"):
        signature.add(backward.Rows, prefix=name)
    signature.add(backward.Queries).add(attention.Sinks, backward.SinkGradients)
    signature.add(backward.ClearedWords, backward.ClearedColumns)
    return signature.add(attention.IndexArray, prefix="cu_seqlens_q")


def _widen() -> Signature:
    return Signature().add(widen.Heads).add(widen.Widened)


def _total() -> Signature:
    signature = Signature().add(total.Partials)
    for index in range(total.TARGETS):
        signature.add(total.Target, prefix=f"target{index}")
    return signature


# The threads of each, and its parameters. Its template and its header have its name.
HELPERS: dict[str, tuple[int, Callable[[], Signature]]] = {
    "repack": (256, _repack),
    "pad_channels": (256, _pad_channels),
    "route": (1024, _route),
    "combine": (256, _combine),
    "quantize": (256, _quantize),
    "to_scaled": (256, _to_scaled),
    "pack_mask": (256, _pack_mask),
    "mark_keys": (256, _mark_keys),
    "list_blocks": (512, _list_blocks),
    "reorder": (256, _reorder),
    "sum_groups": (128, _sum_groups),
    "query_totals": (256, _query_totals),
    "total": (1024, _total),
    "widen": (256, _widen),
}


@functools.cache
def helper(op: str, arch: str) -> Design:
    name, (threads, parameters) = f"{op}_{arch}", HELPERS[op]
    signature = parameters()
    entry = Entry(name, threads, 1, 0, tuple(signature.parameters))
    return Design(Kernel(name, name, op, arch, {}, entry, f"{op}.cu.j2"), signature, {})
