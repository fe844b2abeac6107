"""A grouped product's own config keys, and the tilings that the JIT chooses among."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.ops.grouped_gemm import bind
from cutlass_codegen.runtime.ops.grouped_gemm.infer import GROUPED, MAX_GROUPS

from ...abi import Signature
from ...config import fields
from ...config.fields import Counts, Section
from ...designing import problems
from ...errors import RuleError
from ...product import explain as product
from ...product.config import SkeletonConfig
from ...product.design import design_product
from ...render import Design
from ...targets.product import Choices, Gather, Geometry
from ..gemm import config as gemm

POOL = (
    *(Choices((m, 256, 64), (1, 1)) for m in (128, 64)),
    *(Choices((m, n, 64), (1, 2)) for m, n in ((128, 256), (192, 192), (128, 128))),
    Choices((128, 256, 64), (2, 1)),
    *(Choices((64, n, 64), (1, 1)) for n in (128, 64)),
)

_LEFT_TO_THE_DEVICE = (None, "auto", "stream_k", "data_parallel")


class GroupedShapes(Section):
    """Every combination of these sizes."""

    tokens: Counts
    experts: Counts
    k: Counts
    n: Counts


class Config(SkeletonConfig):
    """A product whose rows fall into groups, each with its own B."""

    OP: ClassVar = "grouped_gemm"
    SWEEPABLE: ClassVar = tuple(key for key in gemm.Config.SWEEPABLE if key not in ("splits", "raster", "swizzle"))
    TEMPLATE: ClassVar = "grouped_gemm.cu.j2"
    PREFIX: ClassVar = "g"
    DIALECT: ClassVar = GROUPED
    GATHERS: ClassVar = {HOPPER_SKELETON: Gather(row_bytes=8, rows=16), PORTABLE_SKELETON: Gather(registers_per_copy=2)}
    SCHEDULE: ClassVar = (bind.Walk,)
    SHARING: ClassVar = bind.Cutting
    GROUPED: ClassVar = True

    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(("b",), fields.order)),
        WithJsonSchema(fields.by_key_schema(("b",), {"enum": ["row", "col"]})),
    ] = {}
    """The default, b: col, is a transposed view of weights [E, N, K]. Weights [E, K, N] are b: row."""
    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((2, 1))), fields.extents_schema(2)] = (1, 1)
    """On sm_90a, the blocks along M and N that share their loads by multicast."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, GROUPED).text)] | None = None
    """A program over acc, or over gate and up, such as acc * scale[e] + bias[e, n]."""
    shapes: tuple[GroupedShapes, ...] = ()
    """The problems that `codegen verify` runs."""

    def orders(self) -> dict[str, str]:
        return super().orders() | self.layout

    def add_loads(self, signature: Signature, geometry: Geometry) -> None:
        if geometry.skeleton == HOPPER_SKELETON:  # the portable kernel has these as part of A
            signature.add(bind.GatheredRows)

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        signature.add(bind.Routing, bind.Listed)


def design(config: Config, family: str) -> Design:
    if extra := [
        x for x in ("schedule", "splits", "raster", "swizzle") if getattr(config, x) not in _LEFT_TO_THE_DEVICE
    ]:
        raise RuleError(
            extra[0], "a grouped kernel's tiles are listed, and cut along K, on the device. Use schedule: auto."
        )
    abreast = {"abreast": config.cluster[0]} if config.cluster[0] > 1 else {}
    return design_product(config, family, config.OP, {**abreast, "shapes": problems(config.shapes)})


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    return f"the limit is {MAX_GROUPS:,} experts." if shape["experts"] > MAX_GROUPS else gemm.fault(spec, shape)


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    """The schedule is that of groups of equal size. Blocks that would not share their weights are shown apart."""
    if shape:
        shape = {
            "m": ceil_div(shape["tokens"], shape["experts"]),
            "n": shape["n"],
            "k": shape["k"],
            "batch": shape["experts"],
        }
    return product.explain(design, shape, device)
