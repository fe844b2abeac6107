"""The portable skeleton: mma.sync and cp.async, for every GPU from Ampere on."""

from collections.abc import Sequence

from cutlass_codegen.runtime.core.archs import PORTABLE_SKELETON
from cutlass_codegen.runtime.formats import Format

from ..product import Choices, Target
from .product import Geometry, takes_row_major_b

# These serve every operation. A tile that does not fit the architecture is left out.
POOL = (
    *(Choices(tile) for tile in ((128, 256, 64), (128, 256, 32), (128, 128, 32), (128, 64, 64), (64, 128, 64))),
    *(Choices(tile) for tile in ((64, 64, 64), (128, 32, 64), (32, 128, 64), (16, 128, 64), (16, 64, 64))),
)
QUANTIZED_POOL = (*(Choices((m, 128, 128)) for m in (16, 32, 64, 128)), Choices((16, 64, 128)))
BY_STAGE_POOL = tuple(
    Choices((m, n, 64)) for m, n in ((128, 128), (64, 256), (64, 128), (32, 256), (32, 128), (16, 64))
)


def _pool(form: Format, b_layout: str, b_parts: int, usual: Sequence[Choices]) -> tuple[str, Sequence[Choices]]:
    if form.by_stage:
        return "col", BY_STAGE_POOL
    return b_layout if takes_row_major_b(form) else "col", QUANTIZED_POOL if form.quantized else POOL


TARGET = Target(PORTABLE_SKELETON, Geometry, _pool, has_clusters=False)
