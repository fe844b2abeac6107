"""Hopper's skeleton: wgmma, TMA, clusters and specialised warps."""

from collections.abc import Sequence

from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON
from cutlass_codegen.runtime.formats import Format

from ..product import Choices, Target
from .product import TURNED, Geometry, product_for

# Where B goes through registers.
TURNED_POOL = (
    *(Choices((m, 128, 64), cluster) for m in (128, 64) for cluster in ((2, 1), (1, 2))),
    *(Choices(tile, (1, 1)) for tile in ((64, 256, 64), (48, 256, 64), (32, 256, 64), (32, 128, 64), (16, 64, 64))),
)

QUANTIZED_POOL = (
    *(Choices((8, n, 128)) for n in (128, 256)),
    *(Choices((m, n, 128), (1, 1)) for m in (16, 32, 64) for n in (64, 128)),
    *(Choices((m, 256, 128), (1, 1)) for m in (16, 32)),
    *(Choices((m, 128, 128), (1, 2)) for m in (96, 128, 192, 256)),
    *(Choices((m, 256, 128), (1, 2)) for m in (64, 128)),
    Choices((256, 128, 64), (1, 2)),  # 8-bit codes leave the deeper tile only two stages
    *(Choices((m, 64, 128), cluster_k=2) for m in (16, 32, 64)),
    *(Choices((m, 128, 128), cluster_k=2) for m in (16, 32, 64, 128)),
    *(Choices((m, 192, 128), warps=(1, 12)) for m in (8, 16)),
)
# Beside an operation's own, where scales change along K.
BY_STAGE_POOL = (
    *(Choices((64, n, 64), cluster_k=k) for n, k in ((128, 2), (64, 2), (64, 4))),
    *(Choices((64, n, 64), cluster) for n in (64, 32) for cluster in ((1, 1), (2, 1))),
    Choices((64, 128, 64), pingpong=True),
)


def _pool(form: Format, b_layout: str, b_parts: int, usual: Sequence[Choices]) -> tuple[str, Sequence[Choices]]:
    """Leaves out the tiles that would load a row-major B in narrow boxes."""
    if form.by_stage:  # each slice of a warp has scales of its own, so it is given only one
        low = (x for x in (*usual, *BY_STAGE_POOL) if x.tile[0] in (64, 128)[: 2 - x.pingpong] and not x.warps)
        b_layout, usual = "col", [x._replace(warps=(x.tile[0] // 16, 1)) for x in low if x.tile[2] == 64]
    if product_for(form, b_layout == "col") in TURNED:
        return b_layout, QUANTIZED_POOL if form.quantized else TURNED_POOL
    return b_layout, [x for x in usual if x.tile[1] % ((64 if b_layout == "row" else 16) * b_parts) == 0]


TARGET = Target(HOPPER_SKELETON, Geometry, _pool, has_clusters=True)
