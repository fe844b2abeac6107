"""What keeps a row's bits the same whatever else is in the batch: K is never cut, and the kernels sum in one order."""

import math
from collections.abc import Hashable

from ..core.archs import HOPPER_SKELETON, UNSTAGED_SKELETON
from ..core.errors import ArgumentError
from ..core.manifest import Kernel
from .schedule import Choice, is_thin
from .spec import row_run_of, spec_of, types_of

UNCUT: Choice = ("data_parallel", None)


def uncut(asked: Choice | None) -> Choice:
    """The schedule of an invariant library's call."""
    if asked and asked[0] in ("split_k", "stream_k"):
        raise ArgumentError(f"schedule is {asked[0]}, and an invariant library never cuts K.")
    return UNCUT


def order_of(kernel: Kernel) -> Hashable | None:
    """Kernels for which this is equal give the same bits. None if a row's bits depend on its place in a tile."""
    spec, types = spec_of(kernel), types_of(kernel)
    if spec.cluster_k > 1:
        return None
    if kernel.skeleton == UNSTAGED_SKELETON:  # its warps share K
        return kernel.name
    if is_thin(types.format, spec.tile[0], math.prod(spec.cluster)):  # its chains of sums depend on its warps' columns
        return kernel.name
    # Hopper's tensor cores go along K in the same steps under any tile. Other loops work a stage at a time.
    by_stage = kernel.skeleton != HOPPER_SKELETON or types.format.promotes or types.format.nibbles
    loop = (spec.tile[2], spec.warps[0] == 1, spec.layout["b"]) if by_stage else ()
    return kernel.skeleton, loop, spec.staged_addends, types.reduces_rows and row_run_of(kernel)
