"""Its config keys, and the tilings that the JIT chooses among."""

from typing import Any, ClassVar

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.ops.grouped_weight_grad.plan import Ranges
from cutlass_codegen.runtime.product.bind import Raster

from ...product import along_rows
from ...product import explain as product
from ...render import Design
from ...targets.product import Choices
from ..gemm import config as gemm
from ..grouped_gemm.config import GroupedShapes

_UNUSED = ("precision", "group_size", "layout", "cluster_k", "schedule", "splits")

# A group has few rows, so much of a tile's time is its store, which two teams hide.
POOL = (
    Choices((128, 256, 64), (2, 1)),
    Choices((128, 128, 64), (2, 1), pingpong=True),
    Choices((128, 192, 64), (2, 1), pingpong=True),
    Choices((64, 128, 64)),
    Choices((64, 64, 64)),
)


class Config(along_rows.AlongRowsConfig):
    """The gradient of a grouped product's weights. The tile's M and N count their K and N, and its K counts rows."""

    SWEEPABLE: ClassVar = tuple(x for x in gemm.Config.SWEEPABLE if x not in _UNUSED)
    FIXED: ClassVar = along_rows.AlongRowsConfig.FIXED | {"schedule": ("auto", "data_parallel"), "splits": (None,)}
    TEMPLATE: ClassVar = "grouped_weight_grad.cu.j2"
    PREFIX: ClassVar = "dw"
    SCHEDULE: ClassVar = (Raster, Ranges)

    shapes: tuple[GroupedShapes, ...] = ()
    """The problems that `codegen verify` runs."""


def design(config: Config, family: str) -> Design:
    whole = config.model_copy(update={"schedule": "data_parallel"}) if config.schedule == "auto" else config
    return along_rows.design(whole, family, config.shapes)


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    """The schedule is that of groups of equal size."""
    if shape:
        shape = {
            "m": shape["k"],
            "n": shape["n"],
            "k": ceil_div(shape["tokens"], shape["experts"]),
            "batch": shape["experts"],
        }
    return product.explain(design, shape, device)
