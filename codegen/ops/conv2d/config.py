"""A convolution's own config keys."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, StrictStr

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.ops.conv2d.infer import CONV, filters_fault

from ...abi import Signature
from ...config.fields import Counts, Flag, Section
from ...product import calls
from ...product.config import SkeletonConfig
from ...render import CPP_TYPES
from ...targets.product import Gather, Geometry


class ConvShapes(Section):
    """Every combination of these sizes, padded by half the filter."""

    batch: Counts = (1,)
    height: Counts
    width: Counts
    channels: Counts
    filters: Counts
    size: Counts
    """The filter's height and width."""
    stride: Counts = (1,)
    groups: Counts = (1,)


class Config(SkeletonConfig):
    """A convolution with a fused epilogue. The tile's M counts pixels, and its N filters."""

    SWEEPABLE: ClassVar = ("dtype", "precision", *SkeletonConfig.TILING, "depthwise", "arch")
    TEMPLATE: ClassVar = "conv2d.cu.j2"
    PREFIX: ClassVar = "conv"
    DIALECT: ClassVar = CONV
    SIDE_BY_SIDE: ClassVar = True
    GATHERS: ClassVar = {
        HOPPER_SKELETON: Gather(row_bytes=16, rows=64),
        PORTABLE_SKELETON: Gather(row_bytes=16, registers=16),
    }

    depthwise: Flag = False
    """A direct kernel, for convolutions with one filter for each channel. It has no tile."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, CONV).text)] | None = None
    """A program over acc, such as relu(acc + bias[n]). n is the channel, and m the pixel."""
    shapes: tuple[ConvShapes, ...] = ()
    """The problems that `codegen verify` runs."""

    def add_loads(self, signature: Signature, geometry: Geometry) -> None:
        if geometry.skeleton == HOPPER_SKELETON:  # the portable kernel always gathers
            signature.add(bind.Loading, bind.StageStep)

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        add_image(signature, geometry.elements[0])


def add_image(signature: Signature, dtype: str) -> None:
    signature.add(bind.Image, element=CPP_TYPES[dtype])
    signature.add(bind.ImageAxis, prefix="height").add(bind.ImageAxis, prefix="width")


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    channels, filters, groups = (shape[key] for key in ("channels", "filters", "groups"))
    if channels % groups or filters % groups:
        return f"{groups} groups do not divide the channels and the filters."
    if spec["depthwise"] and not channels == filters == groups > 1:
        return "a depthwise kernel needs as many groups as there are channels and filters, and at least 2."
    return filters_fault(calls.formula_of(spec), filters, groups, channels * spec["depthwise"]) or calls.fault(
        spec, filters
    )
