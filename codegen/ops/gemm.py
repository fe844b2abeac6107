"""GEMM: its own config keys, and the JIT's candidates."""

from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.ops.gemm import GemmRequest
from cutlass_codegen.runtime.ops.gemm_spec import spec_of

from ..config import fields
from ..config.fields import Counts, Section
from ..render import Design
from . import calls, common, gemm_catalog, skeleton
from .common import helpers as helpers
from .gemm_drawing import describe as describe
from .gemm_explain import explain as explain
from .gemm_verify import verify as verify
from .skeleton import SkeletonConfig
from .skeleton import advice as advice
from .skeleton import tunings as tunings

_LAYOUT_KEYS = ("a", "b")


class Shapes(Section):
    """Every combination of these sizes."""

    m: Counts
    n: Counts
    k: Counts
    batch: Counts = (1,)


class Config(SkeletonConfig):
    """A matrix product with a fused epilogue."""

    SWEEPABLE: ClassVar = ("dtype", "precision", "group_size", "layout", *SkeletonConfig.TILING, "arch")

    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(_LAYOUT_KEYS, fields.order)),
        WithJsonSchema(fields.by_key_schema(_LAYOUT_KEYS, {"enum": ["row", "col"]})),
    ] = {}
    """The default, a: row and b: col, is x @ weight.T."""
    shapes: tuple[Shapes, ...] = ()
    """The problems that `codegen verify` runs."""

    def orders(self) -> dict[str, str]:
        return super().orders() | self.layout


call = calls.gemm


def design(config: Config, family: str) -> Design:
    return skeleton.design(config, family, "gemm", {"shapes": common.problems(config.shapes)}, lambda _: None)


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    odd = epilogue.parse(spec["epilogue"], epilogue.ANY).gated and shape["n"] % 2
    return f"N is {shape['n']}, which 'gate' and 'up' cannot halve." if odd else ""


def candidates(request: GemmRequest, arch: str) -> list[Design]:
    legal = gemm_catalog.legal(Config, design, request, arch, request.layout, gemm_catalog.POOL)
    specs = [spec_of(found.kernel) for found in legal]
    return [legal[index] for index in gemm_catalog.shortlist(request, specs)] if legal else []
