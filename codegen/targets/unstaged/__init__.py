"""The unstaged skeleton: mma.sync on operands that are loaded straight into registers, for every GPU from Ampere on."""

from collections.abc import Sequence

from cutlass_codegen.runtime.core.archs import UNSTAGED_SKELETON
from cutlass_codegen.runtime.formats import Format

from ..product import Choices, Target
from .product import Geometry, takes

POOL = (
    *(Choices(tile, warps=(1, 1)) for tile in ((16, 8, 32), (16, 8, 128), (16, 16, 64), (16, 16, 128), (32, 16, 64))),
    Choices((16, 64, 32), warps=(1, 4)),
    Choices((32, 32, 64), warps=(2, 2)),
    Choices((64, 16, 32), warps=(4, 1)),
    Choices((128, 64, 32), warps=(4, 2)),
    *(Choices((m, n, 32), warps=(8, 1)) for m in (128, 256) for n in (16, 32)),
)
QUANTIZED_POOL = (
    *(Choices((16, n, 128), warps=(1, 1)) for n in (16, 24, 32, 56)),
    *(Choices((32, n, 128), warps=(1, 1)) for n in (16, 32)),
)


def _pool(form: Format, b_layout: str, b_parts: int, usual: Sequence[Choices]) -> tuple[str, Sequence[Choices]]:
    pool = () if not takes(form) else QUANTIZED_POOL if form.quantized else POOL
    return "col", [x._replace(stages=0) for x in pool]


TARGET = Target(UNSTAGED_SKELETON, Geometry, _pool, has_clusters=False)
