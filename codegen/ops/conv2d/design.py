"""A convolution's kinds of kernel, and the JIT's candidates."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.ops.conv2d.choose import ConvRequest
from cutlass_codegen.runtime.ops.conv2d.patch import Images, PatchTiling, patch_tiling
from cutlass_codegen.runtime.product.bind import Raster, Sizes
from cutlass_codegen.runtime.product.spec import Types

from ...abi import Signature
from ...designing import problems, struct_name
from ...errors import RuleError
from ...product import catalog, ports
from ...product import design as product
from ...product.design import design_product, type_keys, types_of
from ...render import CPP_TYPES, Design
from ...targets.product import Choices, largest_box, times
from ...targets.sm80.product import WAITING_BYTES
from ..gemm import config as gemm
from . import direct, patch
from .config import Config, PatchKeys, add_image

DEPTHWISE_THREADS = 128
_STRIP_LOOKAHEAD = 4

# The narrow tiles leave some of the SM's memory to L1, which a gather reads through.
POOL = (
    *(Choices((128, n, 64), (2, 1)) for n in (256, 192, 160, 96)),
    *(Choices((m, 128, 64), (2, 1)) for m in (256, 192)),
    *(Choices((m, 128, 64), (1, 2)) for m in (192, 64)),
    Choices((256, 64, 64), (2, 1), stages=4),
    Choices((128, 64, 64), (2, 1), stages=6),
    Choices((256, 32, 64), (1, 1), stages=4),
    Choices((128, 32, 64), (1, 1), stages=6),
    *(Choices((128, 128, 64), (1, 1), pingpong) for pingpong in (False, True)),
    Choices((64, 16, 64), (1, 1), stages=8),
)


def design(config: Config, family: str) -> Design:
    if odd := {config.dtype[key] for key in config.dtype.keys() - {"out"}} - {*FLOATS}:
        raise RuleError("dtype", f"a convolution takes fp16, bf16 and fp32, not {min(odd)}.")
    if config.scales:
        raise RuleError("scales", "a convolution takes no 8-bit values, and so no scales.")
    keys = {"depthwise": config.depthwise, "shapes": problems(config.shapes)}
    keys |= {key: True for key in ("pointwise", "turned") if getattr(config, key)}
    fits = "transpose" in config.op and config.target == HOPPER and types_of(config).format.size == 2
    if config.turned and (not fits or config.depthwise or config.patch or config.stages == 0):
        raise RuleError(
            "turned", f"only a transposed convolution's product on {HOPPER} is, in 16 bits and with stages."
        )
    if config.patch:
        return patch.design(config, family, keys)
    return (
        _depthwise(config, family, keys) if config.depthwise else design_product(config, family, config.operation, keys)
    )


def advice(config: Config, key: str) -> str:
    return (patch.advice if config.patch else product.advice)(config, key)


def tunings(config: Config) -> list[dict[str, Any]]:
    return (patch.tunings if config.patch else product.tunings)(config)


def candidates(request: ConvRequest, arch: str, sms: int) -> list[Design]:
    if made := _patches(request, arch):
        return made
    if not request.depthwise:
        pool, flags = (gemm.POOL, ("pointwise",)) if request.pointwise else (POOL, ())
        made = (
            catalog.candidates(Config, design, pool, request, arch, sms, (*flags, "turned")) if request.turned else []
        )
        return made or catalog.candidates(Config, design, pool, request, arch, sms, flags)
    name = catalog.kernel_name(Config.prefix_for(request.op), request.types, arch, "depthwise")
    return [
        design(
            Config.model_construct(name=name, op=request.op, arch=arch, depthwise=True, **request.types.keys()), name
        )
    ]


def shortlist(
    request: ConvRequest, kernels: Sequence[Kernel], problem: Any, device: Device, sms: int
) -> Sequence[Kernel]:
    if request.patch and isinstance(problem, Images) and not problem.straddles(request.types.out_bytes):
        usual = {*patch.pool(request.patch, wide=False)}  # each new size estimates all that are left
        return [x for x in kernels if patch_tiling(x) in usual] or kernels
    if not request.pointwise:
        return kernels
    # A packed filter's rows start on lines, whether or not the pixels do.
    return catalog.shortlist(request, kernels, problem, device, sms, pixels="row" in request.pointwise.a)


def _patches(request: ConvRequest, arch: str) -> list[Design]:
    """Those of the kernels for small groups that pass the rules."""
    tilings = patch.pool(request.patch) if request.patch else ()
    return [found for x in tilings if (found := _patch(request.op, x, request.types, arch))]


@functools.lru_cache(maxsize=4096)
def _patch(op: str, tiling: PatchTiling, types: Types, arch: str) -> Design | None:
    own, tile = patch.keys_of(tiling), patch.tile_of(tiling)
    geometry = "patch{size[0]}x{size[1]}_s{stride}d{dilation}_{channels}to{filters}".format(**own)
    name = catalog.kernel_name(
        Config.prefix_for(op), types, arch, geometry, times(tile), "paired" * (tiling.images > 1)
    )
    keys: dict[str, Any] = types.keys() | {"patch": PatchKeys.model_construct(**own), "tile": tile}
    try:
        return design(Config.model_construct(name=name, op=op, arch=arch, **keys), name)
    except RuleError:
        return None


def _depthwise(config: Config, family: str, keys: dict[str, Any]) -> Design:
    types = types_of(config)
    if types.sums > 1:
        raise RuleError("epilogue", "a depthwise kernel has one sum for each channel, so it has no 'gate' and 'up'.")
    direct.refuse_keys(config, "depthwise", [*config.TILING, "pointwise"])
    add_image(signature := Signature(), config.op, types.format.a.dtype)
    signature.add(bind.DepthwiseFilter, element=CPP_TYPES[types.format.a.dtype])
    in_strips = not direct.is_pointwise(types)
    own, shared_bytes, template, context = (_in_strips if in_strips else _pointwise)(types, signature)
    entry = Entry(f"{config.operation}_{config.name}", DEPTHWISE_THREADS, 1, shared_bytes, tuple(signature.parameters))
    kernel = Kernel(
        config.name, family, config.operation, config.target, type_keys(types) | own | keys, entry, template
    )
    return Design(kernel, signature, context | {"struct": struct_name(family, "Conv2d" if in_strips else "Epilogue")})


class _Kind(NamedTuple):
    """What differs between the two depthwise kernels."""

    keys: dict[str, Any]
    shared_bytes: int
    template: str
    context: dict[str, Any]


def _pointwise(types: Types, signature: Signature) -> _Kind:
    return _Kind({}, 0, "depthwise.cu.j2", direct.add_pointwise(signature, types))


def _in_strips(types: Types, signature: Signature) -> _Kind:
    """It has the epilogue of a product, for a program that needs more than one element at a time."""
    together = types.formula.columns
    columns = next((x for x in range(64, 257, 16) if x % together == 0), together)
    joining = ports.Joining(types, columns, columns, lambda *_: False, lookahead=_STRIP_LOOKAHEAD)
    ports.add_main_output(signature, joining)
    ports.add_ports(signature.add(Sizes).add(Raster), joining)
    buffer_bytes = largest_box(types, columns).bytes
    context = {"tile": (bind.DEPTHWISE_TILE_PIXELS, columns), "buffer_bytes": buffer_bytes}
    shared_bytes = DEPTHWISE_THREADS // 32 * buffer_bytes + WAITING_BYTES
    keys = {"strip": (1, 16, columns)}
    return _Kind(keys, shared_bytes, "depthwise_strips.cu.j2", context | ports.program_context(signature, joining))
