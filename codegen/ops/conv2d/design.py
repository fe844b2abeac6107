"""A convolution's two kinds of kernel, and the JIT's candidates."""

from typing import Any

from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.ops.conv2d.choose import ConvRequest
from cutlass_codegen.runtime.product.bind import OperandStride

from ...abi import Signature
from ...designing import problems, struct_name
from ...errors import RuleError
from ...product import catalog
from ...product.design import add_operands, design_product, epilogue_context, types_of
from ...render import CPP_TYPES, Design
from ...targets.product import Choices
from .config import Config, add_image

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


def design(config: Config, family: str) -> Design:
    if odd := {*config.dtype.values(), *config.operands.values()} - {*FLOATS}:
        raise RuleError("dtype", f"a convolution takes fp16, bf16 and fp32, not {min(odd)}.")
    keys = {"depthwise": config.depthwise, "shapes": problems(config.shapes)}
    return _depthwise(config, family, keys) if config.depthwise else design_product(config, family, "conv2d", keys)


def candidates(request: ConvRequest, arch: str, sms: int) -> list[Design]:
    if not request.depthwise:
        return catalog.candidates(Config, design, POOL, request, arch, sms)
    name = catalog.kernel_name(Config, request.types, arch, "depthwise")
    return [
        design(Config.model_construct(name=name, op="conv2d", arch=arch, depthwise=True, **request.types.keys()), name)
    ]


def _depthwise(config: Config, family: str, keys: dict[str, Any]) -> Design:
    form, out_dtype, formula, operands = types_of(config)
    dtype = form.a.dtype
    if formula.gated:
        raise RuleError("epilogue", "a depthwise kernel has one sum for each channel, so it has no 'gate' and 'up'.")
    if extra := [key for key in config.TILING if getattr(config, key) != Config.model_fields[key].default]:
        raise RuleError("depthwise", f"a depthwise kernel has no {extra[0]}. Remove one of the two keys.")
    add_image(signature := Signature(), dtype)
    signature.add(bind.DepthwiseFilter, element=CPP_TYPES[dtype]).add(
        bind.DepthwiseOutput, element=CPP_TYPES[out_dtype]
    )
    add_operands(signature, formula, operands, OperandStride)
    spec = {
        "dtype": {"a": dtype, "b": dtype, "out": out_dtype},
        "precision": config.precision,
        "epilogue": formula.text,
        "operands": operands,
        **keys,
    }
    entry = Entry(f"conv2d_{config.name}", DEPTHWISE_THREADS, 1, 0, tuple(signature.parameters))
    context = {"struct": struct_name(family, "Epilogue"), **epilogue_context(formula, form, out_dtype)}
    kernel = Kernel(config.name, family, "conv2d", config.target, spec, entry, "depthwise.cu.j2")
    return Design(kernel, signature, context)
