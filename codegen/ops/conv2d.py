"""Convolution: its own config keys, its two kinds of kernel, and the JIT's candidates."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, StrictStr

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.ops.conv2d import ConvRequest
from cutlass_codegen.runtime.ops.pad_channels import padded

from ..config.fields import Counts, Flag, Section
from ..errors import RuleError
from ..render import CPP_TYPES, Design, Signature
from . import calls, common, gemm_catalog, gemm_drawing, gemm_explain, helper_kernels, skeleton
from .conv2d_verify import verify as verify
from .gemm_catalog import Choices
from .skeleton import SkeletonConfig
from .skeleton import advice as advice
from .skeleton import tunings as tunings

DEPTHWISE_THREADS = 128

# The narrow tiles leave some of the SM's memory to L1, which a gather reads through.
POOL = (
    *(Choices((128, n, 64), (2, 1)) for n in (256, 192, 160, 96)),
    *(Choices((m, 128, 64), (2, 1)) for m in (256, 192)),
    *(Choices((m, 128, 64), (1, 2)) for m in (192, 64)),
    Choices((256, 64, 64), (2, 1), stages=4),
    Choices((128, 64, 64), (2, 1), stages=6),
    Choices((256, 32, 64), (1, 1), stages=4),
    Choices((128, 32, 64), (1, 1), stages=6),
    Choices((128, 128, 64), (1, 1)),
)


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


Shapes = ConvShapes


class Config(SkeletonConfig):
    """A convolution with a fused epilogue. The tile's M counts pixels, and its N filters."""

    SWEEPABLE: ClassVar = ("dtype", "precision", *SkeletonConfig.TILING, "depthwise", "arch")
    TEMPLATE: ClassVar = "conv2d.cu.j2"
    MAINLOOP: ClassVar = "conv"

    depthwise: Flag = False
    """A direct kernel, for convolutions with one filter for each channel. It has no tile."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, epilogue.CONV).text)] | None = None
    """An expression over acc, such as relu(acc + bias[n]). n is the channel, and m the pixel."""
    shapes: tuple[ConvShapes, ...] = ()
    """The problems that `codegen verify` runs."""


call = calls.conv2d


def design(config: Config, family: str) -> Design:
    if odd := {*config.dtype.values(), *config.operands.values()} - {*FLOATS}:
        raise RuleError("dtype", f"a convolution takes fp16, bf16 and fp32, not {min(odd)}.")
    keys = {"depthwise": config.depthwise, "shapes": common.problems(config.shapes)}
    if config.depthwise:
        return _depthwise(config, family, keys)

    element = skeleton.geometry_of(config).elements[0]
    return skeleton.design(config, family, "conv2d", keys, lambda signature: _add_image(signature, element))


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    channels, filters, groups = (shape[key] for key in ("channels", "filters", "groups"))
    if channels % groups or filters % groups:
        return f"{groups} groups do not divide the channels and the filters."
    if spec["depthwise"] and not channels == filters == groups > 1:
        return "a depthwise kernel needs as many groups as there are channels and filters, and at least 2."
    if epilogue.parse(spec["epilogue"]).gated and (groups > 1 or filters % 2):
        return "'gate' and 'up' need an even number of filters, in one group."
    return ""


def helpers(arch: str) -> list[Design]:
    return [*common.helpers(arch), helper_kernels.pad_channels(arch)]


def candidates(request: ConvRequest, arch: str) -> list[Design]:
    if request.depthwise:
        keys: dict[str, Any] = {"op": "conv2d", "arch": arch, **request.fields()}
        name = gemm_catalog.kernel_name(keys, "depthwise")
        return [design(Config.model_construct(name=name, depthwise=True, **keys), name)]
    return gemm_catalog.legal(Config, design, request, arch, {}, POOL)


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    if design.kernel.spec["depthwise"]:
        return {"schedule": None}
    if shape:
        pixels = shape["batch"] * math.prod(axis.out for axis in calls.axes_of(shape))
        depth = shape["size"] ** 2 * padded(
            shape["channels"] // shape["groups"], design.context["geometry"].format.size
        )
        shape = {"m": pixels, "n": shape["filters"] // shape["groups"], "k": depth, "batch": shape["groups"]}
    return gemm_explain.explain(design, shape, device)


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    if (spec := kernel["spec"])["depthwise"]:
        yield f"{kernel['name']}: {spec['dtype']['a']} to {spec['dtype']['out']}, {spec['epilogue']}"
        yield f"  depthwise  {DEPTHWISE_THREADS} threads, each with 8 channels of 4 pixels"
    else:
        yield from gemm_drawing.describe(kernel)


def _depthwise(config: Config, family: str, keys: dict[str, Any]) -> Design:
    form, out_dtype, formula, operands = skeleton.types_of(config)
    dtype = form.a
    if formula.gated:
        raise RuleError("epilogue", "a depthwise kernel has one sum for each channel, so it has no 'gate' and 'up'.")
    if extra := [key for key in config.TILING if getattr(config, key) != Config.model_fields[key].default]:
        raise RuleError("depthwise", f"a depthwise kernel has no {extra[0]}. Remove one of the two keys.")
    signature = _add_image(Signature(), dtype)
    signature.pointer("filter", f"const {CPP_TYPES[dtype]}").scalars("int64", "filter_stride").line()
    signature.pointer("d_data", CPP_TYPES[out_dtype]).scalars("int64", "d_stride")
    signature.scalars("int32", "lines", "n", "d_aligned").line()
    skeleton.add_operands(signature, formula, operands, "stride")
    spec = {
        "dtype": {"a": dtype, "b": dtype, "out": out_dtype},
        "precision": config.precision,
        "epilogue": formula.text,
        "operands": operands,
        **keys,
    }
    entry = Entry(f"conv2d_{config.name}", DEPTHWISE_THREADS, 1, 0, tuple(signature.parameters))
    context = {"struct": common.struct_name(family, "Epilogue"), **skeleton.epilogue_context(formula, form, out_dtype)}
    kernel = Kernel(config.name, family, "conv2d", config.target, spec, entry, "depthwise.cu.j2")
    return Design(kernel, signature.lines, context)


def _add_image(signature: Signature, element: str) -> Signature:
    signature.pointer("image", f"const {CPP_TYPES[element]}").scalars("int32", "channels")
    signature.scalars("int64", "image_step", "group_step").line()
    for axis in ("height", "width"):
        signature.scalars("int32", axis, *(f"{axis}_{x}" for x in ("out", "taps", "stride", "dilation", "padding")))
        signature.scalars("int64", f"{axis}_step").line()
    return signature
