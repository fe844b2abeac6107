"""GEMM's own config keys, and the tilings that the JIT chooses among."""

from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from ...config import fields
from ...config.fields import Counts, Section
from ...designing import problems
from ...product import calls
from ...product.config import SkeletonConfig
from ...product.design import design_product
from ...render import Design
from ...targets.product import Choices

_LAYOUT_KEYS = ("a", "b")
_PAIRED = ((128, 256, 64), (128, 192, 64), (128, 160, 64), (128, 128, 64), (128, 96, 64), (128, 64, 64))

POOL = (
    *(
        Choices(tile, pair)
        for tile in (*_PAIRED, (192, 192, 64), (64, 128, 64), (64, 64, 128))
        for pair in ((2, 1), (1, 2))
    ),
    *(Choices(tile, (1, 2)) for tile in ((256, 160, 64), (256, 128, 64), (128, 224, 64))),
    *(Choices(tile, (2, 2)) for tile in ((128, 256, 64), (128, 192, 64), (128, 128, 64), (128, 64, 64), (64, 64, 128))),
    *(Choices(tile, (2, 1), pingpong=True) for tile in ((128, 192, 64), (128, 128, 64))),
    *(Choices(tile, (1, 1)) for tile in ((128, 64, 64), (64, 112, 128), (64, 64, 128), (64, 32, 128))),
)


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


def design(config: Config, family: str) -> Design:
    return design_product(config, family, "gemm", {"shapes": problems(config.shapes)})


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    return calls.fault(spec, shape["n"])
