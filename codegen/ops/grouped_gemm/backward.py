"""The kernels that give a grouped product's gradients, as `runtime/torch/backward/experts.py` calls them."""

from collections.abc import Iterator

from cutlass_codegen.runtime.epilogue.derivative import BY_GROUP
from cutlass_codegen.runtime.product import derivatives
from cutlass_codegen.runtime.product.spec import types_of

from ...config.backward import Companion
from ...render import Design
from .config import Config


def gradient_kernels(config: Config, design: Design) -> Iterator[Companion]:
    types, turned = types_of(design.kernel), {"row": "col", "col": "row"}[config.orders()["b"]]
    form, dtype = types.format, dict.fromkeys("ab", types.format.a.dtype)
    if form.quantized:
        keys = {"op": "moe_gemm", "dtype": {"a": form.a.dtype, "b": form.b.dtype}, "group_size": form.b.block}
        yield Companion("identity", {"op": "gemm", "dtype": dtype, "epilogue": derivatives.IDENTITY})
        yield Companion("dequantize", keys)
    keys = {"op": config.OP, "dtype": dtype, "precision": form.precision}
    yield Companion("dx", keys, [{"layout": {"b": "col" if form.quantized else turned}}])
    if form.size == 4:  # which is split into parts
        yield Companion("dw", {"op": "grouped_weight_grad", "dtype": {"a": "bf16", "b": "bf16", "out": "fp32"}})
    if form.size == 2 and not form.quantized:
        yield Companion("dw", {"op": "grouped_weight_grad", "dtype": dtype})
    if form.size == 2 and any(kind in BY_GROUP for _, kind in types.formula.operands):
        keys = {"op": "grouped_weight_grad", "dtype": dtype | {"out": "fp32"}}
        yield Companion("totals", keys, [{"tile": (64, 128, 64), "cluster": (1, 1)}])
