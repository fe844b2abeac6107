"""A convolution's own config keys."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core import manifest
from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.ops.conv2d.choose import POINTWISE
from cutlass_codegen.runtime.ops.conv2d.infer import AXIS_NAMES, CONV, filters_fault
from cutlass_codegen.runtime.ops.conv2d.patch import MAX_CHANNELS, MAX_FILTERS, Patch
from cutlass_codegen.runtime.ops.conv2d.turned import TURNED, TapSteps

from ...abi import Signature
from ...config import fields
from ...config.fields import Count, Counts, Flag, Section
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


class VolumeShapes(ConvShapes):
    """Every combination of these sizes, padded by half the filter."""

    depth: Counts
    size: Counts
    """The filter's depth, height and width."""


def _size(value: object) -> tuple[int, ...]:
    return (fields.count(value),) * 2 if fields.word_of(value).isdigit() else fields.extents((3, 3))(value)


def _at_most(most: int) -> AfterValidator:
    def check(value: int) -> int:
        if value > most:
            raise ValueError(f"a group has at most {most}, not {value}. Leave out patch for wider groups.")
        return value

    return AfterValidator(check)


def _one_or_two(value: int) -> int:
    if value > 2:
        raise ValueError(f"a tile spans 1 or 2 images, not {value}.")
    return value


class PatchKeys(Section):
    """The one geometry that the kernel serves. Images may have any size and padding, and any number of groups."""

    size: Annotated[tuple[int, int], PlainValidator(_size), WithJsonSchema({"type": ["integer", "array", "string"]})]
    """The filter's height and width, or one number for both."""
    stride: Count = 1
    dilation: Count = 1
    channels: Annotated[Count, _at_most(MAX_CHANNELS)]
    """Of one group. Depthwise convolution has 1."""
    filters: Annotated[Count, _at_most(MAX_FILTERS)] | None = None
    """Of one group. The default is its channels."""
    images: Annotated[Count, AfterValidator(_one_or_two)] = 1
    """That a tile spans. With 2, a line is 8 pixels of each, which suits narrow outputs."""

    def geometry(self) -> Patch:
        return Patch(self.size, self.stride, self.dilation, self.channels, self.filters or self.channels)


class Config(SkeletonConfig):
    """A convolution with a fused epilogue. The tile's M counts pixels, and its N filters."""

    SWEEPABLE: ClassVar = ("dtype", "precision", *SkeletonConfig.TILING, "depthwise", "pointwise", "arch")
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
    pointwise: Flag = False
    """Only for 1x1 filters on every pixel, in one group. It is a GEMM's kernel, and can have any tiling of one."""
    turned: Flag = False
    """Only for a transposed convolution on sm_90a, in one group of whole 64 channels. It does not copy the filter."""
    patch: PatchKeys | None = None
    """A kernel on tensor cores for groups of few channels, compiled for this geometry. Of the tiling, it has a tile."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, CONV).text)] | None = None
    """A program over acc, such as relu(acc + bias[n]). n is the channel, and m the pixel."""
    shapes: tuple[ConvShapes, ...] = ()
    """The problems that `codegen verify` runs."""

    @classmethod
    def prefix_for(cls, op: str) -> str:
        return cls.PREFIX + "t" * ("transpose" in op) + "3d" * ("3d" in op)

    @property
    def operation(self) -> str:
        """Its name, and not an alias."""
        return "conv2d" if self.op == "conv" else self.op

    def template_name(self) -> str:
        return SkeletonConfig.TEMPLATE if self.pointwise else "conv_turned.cu.j2" if self.turned else self.TEMPLATE

    def orders(self) -> dict[str, str]:
        return {"a": "row", "b": "row" if self.turned else "col"}

    def gather(self, skeleton: str) -> Gather | None:
        return None if self.pointwise else super().gather(skeleton)

    def add_loads(self, signature: Signature, geometry: Geometry) -> None:
        if geometry.gather and geometry.skeleton == HOPPER_SKELETON:  # the portable kernel always gathers
            add_loading(signature, self.op)

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        if geometry.gather:
            add_image(signature, self.op, geometry.elements[0])
        if "transpose" in self.op:
            signature.add(bind.Lines, *[TapSteps] * (self.turned and not self.pointwise))


def add_loading(signature: Signature, op: str) -> None:
    signature.add(bind.Loading, bind.StageStep, *[bind.StagePlane] * ("3d" in op))


def add_image(signature: Signature, op: str, dtype: str) -> None:
    signature.add(bind.Image, element=CPP_TYPES[dtype])
    for axis in AXIS_NAMES["3d" not in op :]:
        signature.add(bind.ImageAxis, prefix=axis)


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    channels, filters, groups = (shape[key] for key in ("channels", "filters", "groups"))
    if channels % groups or filters % groups:
        return f"{groups} groups do not divide the channels and the filters."
    if spec["depthwise"] and not channels == filters == groups > 1:
        return "a depthwise kernel needs as many groups as there are channels and filters, and at least 2."
    if "pointwise" in spec and (shape["size"], shape["stride"], groups) != (1, 1, 1):
        return f"this kernel serves only {POINTWISE}."
    if "turned" in spec and (groups > 1 or channels % 64 or filters % 8 or shape["stride"] > shape["size"]):
        return f"this kernel serves only {TURNED}."
    if patch := spec.get("patch"):
        given = Patch((shape["size"],) * 2, shape["stride"], patch["dilation"], channels // groups, filters // groups)
        if groups == 1 or given != (served := manifest.decode(Patch, patch, "patch")):
            return f"this kernel serves only {served}."
    return filters_fault(calls.formula_of(spec), filters, groups, channels * spec["depthwise"]) or calls.fault(
        spec, filters
    )
