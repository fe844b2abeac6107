"""Its config keys, and the tilings that the JIT chooses among."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator

from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.ops.conv2d_filter_grad.plan import RUN

from ...abi import Signature
from ...config import fields
from ...errors import RuleError
from ...product import along_rows
from ...product import explain as product
from ...render import Design
from ...targets.product import Choices, Gather, Geometry
from ..conv2d.calls import axes_of, image_in
from ..conv2d.config import ConvShapes, add_image, add_loading

_SLAB = 64

# A filter of 3x3 has whole tiles of 192 elements.
POOL = (
    *(Choices((128, n, 64), (1, 2)) for n in (256, 192)),
    *(Choices((128, n, 64)) for n in (256, 192, 128, 64)),
    Choices((256, 128, 64), (1, 2)),
    *(Choices((64, n, 64)) for n in (192, 64)),
)


class Config(along_rows.AlongRowsConfig):
    """The gradient of a convolution's filter. The tile's M counts filters, its N their elements, and its K pixels."""

    SWEEPABLE: ClassVar = ("dtype", *(x for x in along_rows.AlongRowsConfig.TILING if x != "cluster_k"), "arch")
    FIXED: ClassVar = along_rows.AlongRowsConfig.FIXED | {"epilogue": (None, "acc")}
    TEMPLATE: ClassVar = "conv2d_filter_grad.cu.j2"
    PREFIX: ClassVar = "dfilter"
    GATHERS: ClassVar = {HOPPER_SKELETON: Gather(rows=64), PORTABLE_SKELETON: Gather(row_bytes=16, registers=24)}

    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((1, 2))), fields.extents_schema(2)] = (1, 1)
    """On sm_90a, 1, and the blocks along N that share their loads by multicast."""
    shapes: tuple[ConvShapes, ...] = ()
    """The convolutions whose gradients `codegen verify` runs."""

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        add_image(signature, self.op, geometry.elements[0])
        if geometry.skeleton == HOPPER_SKELETON:
            add_loading(signature, self.op)


def design(config: Config, family: str) -> Design:
    if config.cluster[0] > 1:
        raise RuleError("cluster", "each block loads its own part of the image, so a cluster has 1 block along M.")
    found = along_rows.design(config, family, config.shapes)
    (m, n, _), across = found.kernel.spec["tile"], found.kernel.spec["warps"][1]
    if found.kernel.skeleton == HOPPER_SKELETON and n % (_SLAB * across):
        raise RuleError("tile", f"tile N is {n}, and each warpgroup's part of it must be a multiple of {_SLAB}.")
    if n > RUN * m:
        raise RuleError("tile", f"tile N is {n}, and may be at most {RUN} times tile M.")
    return found


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    if shape:
        axes, groups = axes_of(image_in(shape), shape["size"], shape["stride"]), shape["groups"]
        n, k = shape["size"] ** len(axes) * round_up(shape["channels"] // groups, RUN), math.prod(x.out for x in axes)
        shape = {"m": shape["filters"] // groups, "n": n, "k": shape["batch"] * k, "batch": groups}
    return product.explain(design, shape, device)
