"""What fits on an SM, and what follows from a tile, for each skeleton's attention kernel."""

from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON

from . import shared, sm80, sm90

RULES: dict[str, type[shared.Geometry]] = {HOPPER_SKELETON: sm90.Geometry, PORTABLE_SKELETON: sm80.Geometry}
