"""The kernels that give the gradients of a convolution's image and filter."""

from collections.abc import Iterator

from cutlass_codegen.runtime.product.spec import types_of

from ...config.backward import Companion
from ...render import Design
from .config import Config


def gradient_kernels(config: Config, design: Design) -> Iterator[Companion]:
    """Those of a plain convolution and of a transposed one are each other."""
    form, other = types_of(design.kernel).format, "conv_transpose2d" if config.operation == "conv2d" else "conv2d"
    dtype = dict.fromkeys("ab", form.a.dtype)
    yield Companion("dx", keys := {"op": other, "dtype": dtype, "precision": form.precision})
    if config.depthwise:  # the other is then for the phases that no tap reaches
        yield Companion("dx_depthwise", keys | {"depthwise": True})
    if form.size == 2:
        yield Companion("dw", {"op": "conv2d_filter_grad", "dtype": dtype})
