"""What the gradients that sum over the rows of two arrays share: neither A nor B is K-major."""

from collections.abc import Sequence
from typing import Any, ClassVar

from cutlass_codegen.runtime.product.choose import ALONG_ROWS

from ..designing import problems
from ..errors import RuleError
from ..render import Design
from .config import SkeletonConfig
from .design import design_product, types_of


class AlongRowsConfig(SkeletonConfig):
    # Keys that it has no use for, and what they may be.
    FIXED: ClassVar[dict[str, Sequence[Any]]] = {"cluster_k": (1,), "precision": ("full",), "backward": (False,)}

    def orders(self) -> dict[str, str]:
        return dict(ALONG_ROWS)


def design(config: AlongRowsConfig, family: str, shapes: Any) -> Design:
    for key in (key for key, values in config.FIXED.items() if getattr(config, key) not in values):
        raise RuleError(key, f"{config.op} cannot have {key}: {getattr(config, key)}.")
    if config.stages == 0:
        raise RuleError("stages", "only a GEMM and a pointwise convolution can do without stages.")
    types = types_of(config)
    if {types.format.a.dtype, types.format.b.dtype} not in ({"fp16"}, {"bf16"}):
        raise RuleError("dtype", f"{config.op} takes fp16 or bf16, and not {types.format.name}.")
    if types.sums > 1:
        raise RuleError("epilogue", "this one takes one sum at a time, as acc.")
    return design_product(config, family, config.op, {"shapes": problems(shapes)})
