"""The operations. Each is a package with a public method, and an `OPERATION` that says how its calls are planned."""

import importlib
from typing import Final

from ..planning.operation import Caller, Operation
from . import (
    attention,
    attention_backward,
    block_mask,
    conv2d,
    conv2d_filter_grad,
    conv3d,
    conv3d_filter_grad,
    conv_transpose2d,
    conv_transpose3d,
    gemm,
    grouped_gemm,
    grouped_weight_grad,
    moe,
    moe_gemm,
    pack_filter,
    quantize,
    to_scaled,
)


class Operations(Caller):
    """The registry: a line here makes an operation a method of every library, and a custom op of torch."""

    gemm: Final = gemm.gemm
    grouped_gemm: Final = grouped_gemm.grouped_gemm
    grouped_weight_grad: Final = grouped_weight_grad.grouped_weight_grad
    moe_gemm: Final = moe_gemm.moe_gemm
    moe: Final = moe.moe
    quantize: Final = quantize.quantize
    to_scaled: Final = to_scaled.to_scaled
    conv1d = conv2d.conv1d  # which is only another way to call the next
    conv2d: Final = conv2d.conv2d
    conv_transpose2d: Final = conv_transpose2d.conv_transpose2d
    conv2d_filter_grad: Final = conv2d_filter_grad.conv2d_filter_grad
    conv3d: Final = conv3d.conv3d
    conv_transpose3d: Final = conv_transpose3d.conv_transpose3d
    conv3d_filter_grad: Final = conv3d_filter_grad.conv3d_filter_grad
    pack_filter: Final = pack_filter.pack_filter
    attention: Final = attention.attention
    attention_backward: Final = attention_backward.attention_backward
    block_mask: Final = block_mask.block_mask


OPERATIONS: dict[str, Operation] = {
    name: importlib.import_module(f".{name}", __name__).OPERATION for name in Operations.__annotations__
}
