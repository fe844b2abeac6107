"""The skeletons that kernels are generated for. Each is a package, named as its headers' folder is."""

from cutlass_codegen.runtime.core.archs import skeleton_for

from . import sm80, sm90
from .product import Target

TARGETS = {target.name: target for target in (sm90.TARGET, sm80.TARGET)}


def target_for(arch: str) -> Target:
    return TARGETS[skeleton_for(arch)]
