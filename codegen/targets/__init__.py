"""The skeletons that kernels are generated for. Each is a package, named as its headers' folder is."""

from cutlass_codegen.runtime.core.archs import skeleton_for

from . import sm80, sm90, unstaged
from .product import Target

TARGETS = {target.name: target for target in (sm90.TARGET, sm80.TARGET, unstaged.TARGET)}


def target_for(arch: str, stages: object = "auto") -> Target:
    return unstaged.TARGET if stages == 0 else TARGETS[skeleton_for(arch)]
