"""The mixture-of-experts GEMM, which `Library.moe` uses too. Its kernel is a grouped GEMM's."""

from typing import ClassVar

from cutlass_codegen.runtime.ops.grouped import GroupedRequest

from ..render import Design
from . import calls, grouped_gemm, helper_kernels
from .grouped_gemm import Shapes as Shapes
from .grouped_gemm import advice as advice
from .grouped_gemm import describe as describe
from .grouped_gemm import design as design
from .grouped_gemm import explain as explain
from .grouped_gemm import fault as fault
from .grouped_gemm import tunings as tunings
from .grouped_gemm import verify as verify


class Config(grouped_gemm.Config):
    """A product that sends each token through its own experts."""

    OP: ClassVar = "moe_gemm"


call = calls.moe_gemm


def helpers(arch: str) -> list[Design]:
    return [*grouped_gemm.helpers(arch), helper_kernels.combine(arch)]


def candidates(request: GroupedRequest, arch: str) -> list[Design]:
    return grouped_gemm.candidates(request, arch, Config)
