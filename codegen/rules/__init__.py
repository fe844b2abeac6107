"""What fits on an SM, and what follows from a tile. Configs, sweeps, the JIT and the tuner all pass through here.

Each skeleton has a Geometry for GEMM and one for attention. `of` is the one place that says which serves an arch.
"""

from typing import NamedTuple

from cutlass_codegen.runtime.core.archs import HOPPER

from . import attention, gemm, hopper, hopper_attention, portable, portable_attention


class Rules(NamedTuple):
    folder: str  # of its headers and templates, and its namespace
    gemm: type[gemm.Geometry]
    attention: type[attention.Geometry]


def of(arch: str) -> Rules:
    if arch == HOPPER:
        return Rules("sm90", hopper.Geometry, hopper_attention.Geometry)
    return Rules("sm80", portable.Geometry, portable_attention.Geometry)
