"""The operations. Each is a package with an `OPERATION`, and has a namesake in `runtime.ops`."""

from cutlass_codegen.runtime.core.manifest import Kernel

from ..helpers import helper
from ..render import Design
from . import (
    attention,
    attention_backward,
    conv2d,
    conv2d_filter_grad,
    conv3d,
    conv3d_filter_grad,
    conv_transpose2d,
    conv_transpose3d,
    gemm,
    grouped_gemm,
    grouped_weight_grad,
    moe_gemm,
)

OPERATIONS = {
    operation.name: operation
    for operation in (
        gemm.OPERATION,
        attention.OPERATION,
        conv2d.OPERATION,
        grouped_gemm.OPERATION,
        moe_gemm.OPERATION,
        attention_backward.OPERATION,
        conv_transpose2d.OPERATION,
        conv2d_filter_grad.OPERATION,
        grouped_weight_grad.OPERATION,
        conv3d.OPERATION,
        conv_transpose3d.OPERATION,
        conv3d_filter_grad.OPERATION,
    )
}
ALIASES = {alias: name for name, operation in OPERATIONS.items() for alias in operation.aliases}


def helpers_of(kernel: Kernel) -> list[Design]:
    """The other kernels that calls of this one may launch."""
    return [helper(op, kernel.arch) for op in OPERATIONS[kernel.op].helpers(kernel.spec)]
