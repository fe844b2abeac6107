"""Convolution: its own config keys, its two kinds of kernel, and the JIT's candidates."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, StrictStr

from runtime import epilogue
from runtime.driver import Device
from runtime.manifest import Entry, Kernel
from runtime.ops.conv2d import ConvRequest
from runtime.ops.pad_channels import padded

from ..config.fields import Counts, Flag, Section
from ..errors import RuleError
from ..hopper import times
from ..render import CPP_TYPES, Design, Signature
from . import common, gemm_drawing, gemm_explain, pad_channels, skeleton
from .conv2d_verify import axes_of
from .conv2d_verify import verify as verify
from .skeleton import SkeletonConfig
from .skeleton import advice as advice

DEPTHWISE_THREADS = 128

# A tile, a cluster and the stages. The narrow ones leave some of the SM's memory to L1, which a gather reads through.
POOL: tuple[tuple[tuple[int, int, int], tuple[int, int], Any], ...] = (
    *(((128, n, 64), (2, 1), "auto") for n in (256, 192, 160, 96)),
    *(((m, 128, 64), (2, 1), "auto") for m in (256, 192)),
    *(((m, 128, 64), (1, 2), "auto") for m in (192, 64)),
    ((256, 64, 64), (2, 1), 4),
    ((128, 64, 64), (2, 1), 6),
    ((256, 32, 64), (1, 1), 4),
    ((128, 32, 64), (1, 1), 6),
    ((128, 128, 64), (1, 1), "auto"),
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

    SWEEPABLE: ClassVar = ("dtype", *SkeletonConfig.TILING, "depthwise")
    GATHERS: ClassVar = True

    depthwise: Flag = False
    """A direct kernel, for convolutions with one filter for each channel. It has no tile."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, epilogue.CONV).text)] | None = None
    """An expression over acc, such as relu(acc + bias[n]). n is the channel, and m the pixel."""
    shapes: tuple[ConvShapes, ...] = ()
    """The problems that `codegen verify` runs."""


def design(config: Config, family: str) -> Design:
    keys = {"depthwise": config.depthwise, "shapes": common.problems(config.shapes)}
    if config.depthwise:
        return _depthwise(config, family, keys)

    def parameters(signature: Signature) -> None:
        _add_image(signature, config).scalars("int32", "loader", "stage_row", "stage_column", "stage_channel").line()

    return skeleton.design(config, family, "conv2d", keys, parameters)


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
    return [*common.helpers(arch), pad_channels.design(arch)]


def candidates(request: ConvRequest) -> list[Design]:
    wanted = (tuple(request.dtype.items()), request.epilogue, tuple(sorted(request.operands.items())))
    return [x for x in _candidates(request.depthwise, *wanted) if x.kernel.launch.cluster <= request.sms]


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    if design.kernel.spec["depthwise"]:
        return {"schedule": None}
    if shape:
        pixels = shape["batch"] * math.prod(axis.out for axis in axes_of(shape))
        depth = shape["size"] ** 2 * padded(shape["channels"] // shape["groups"])
        shape = {"m": pixels, "n": shape["filters"] // shape["groups"], "k": depth, "batch": shape["groups"]}
    return gemm_explain.explain(design, shape, device)


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    if (spec := kernel["spec"])["depthwise"]:
        yield f"{kernel['name']}: {spec['dtype']['a']} to {spec['dtype']['out']}, {spec['epilogue']}"
        yield f"  depthwise  {DEPTHWISE_THREADS} threads, each with 8 channels of 4 pixels"
    else:
        yield from gemm_drawing.describe(kernel)


@functools.lru_cache(maxsize=1024)
def _candidates(
    depthwise: bool, types: tuple[tuple[str, str], ...], formula: str, arrays: tuple[tuple[str, str], ...]
) -> tuple[Design, ...]:
    dtype, operands = dict(types), dict(arrays)
    tags = [f"to_{dtype['out']}"] * (dtype["out"] != dtype["a"])
    tags += [common.formula_tag(formula, operands)] * (formula != "acc")
    tiled = {f"{times(x)}_c{times(y)}": {"tile": x, "cluster": y, "stages": z} for x, y, z in POOL}
    choices: dict[str, Any] = {"depthwise": {"depthwise": True}} if depthwise else tiled
    found = []
    for word, keys in choices.items():
        name = "_".join([dtype["a"], word, *tags])
        config = Config.model_construct(
            name=name, op="conv2d", dtype=dtype, epilogue=formula, operands=operands, **keys
        )
        with contextlib.suppress(RuleError):
            found.append(design(config, name))
    return tuple(found)


def _depthwise(config: Config, family: str, keys: dict[str, Any]) -> Design:
    dtype, out_dtype, formula, operands = skeleton.types_of(config)
    if formula.gated:
        raise RuleError("epilogue", "a depthwise kernel has one sum for each channel, so it has no 'gate' and 'up'.")
    if extra := [key for key in config.TILING if getattr(config, key) != Config.model_fields[key].default]:
        raise RuleError("depthwise", f"a depthwise kernel has no {extra[0]}. Remove one of the two keys.")
    signature = _add_image(Signature(), config)
    signature.pointer("filter", f"const {CPP_TYPES[dtype]}").scalars("int64", "filter_stride").line()
    signature.pointer("d_data", CPP_TYPES[out_dtype]).scalars("int64", "d_stride")
    signature.scalars("int32", "lines", "n", "d_aligned").line()
    skeleton.add_operands(signature, formula, operands, "stride")
    spec = {"dtype": {"a": dtype, "b": dtype, "out": out_dtype}, "epilogue": formula.text, "operands": operands, **keys}
    entry = Entry(f"conv2d_{config.name}", DEPTHWISE_THREADS, 1, 0, tuple(signature.parameters))
    context = {"struct": common.struct_name(family, "Epilogue"), **skeleton.epilogue_context(formula, out_dtype)}
    kernel = Kernel(config.name, family, "conv2d", config.arch or "sm_90a", spec, entry)
    return Design(kernel, "depthwise.cu.j2", signature.lines, context)


def _add_image(signature: Signature, config: Config) -> Signature:
    signature.pointer("image", f"const {CPP_TYPES[skeleton.types_of(config)[0]]}").scalars("int32", "channels")
    signature.scalars("int64", "image_step", "group_step").line()
    for axis in ("height", "width"):
        signature.scalars("int32", axis, *(f"{axis}_{x}" for x in ("out", "taps", "stride", "dilation", "padding")))
        signature.scalars("int64", f"{axis}_step").line()
    return signature
