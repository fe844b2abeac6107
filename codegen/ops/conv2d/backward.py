"""The kernels that give the gradients of a convolution's image and filter."""

from collections.abc import Iterator

from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.product.spec import types_of

from ...config.backward import Companion
from ...render import Design
from .config import Config


def gradient_kernels(config: Config, design: Design) -> Iterator[Companion]:
    """Those of a plain convolution and of a transposed one are each other."""
    form, rank = types_of(design.kernel).format, config.operation[-2:]
    other = f"conv{rank}" if "transpose" in config.operation else f"conv_transpose{rank}"
    dtype = dict.fromkeys("ab", form.a.dtype)
    yield Companion("dx", keys := {"op": other, "dtype": dtype, "precision": form.precision})
    if config.depthwise:  # the other is then for the phases that no tap reaches
        yield Companion("dx_depthwise", keys | {"depthwise": True})
    if (
        form.size == 2
        and design.kernel.arch == HOPPER
        and "transpose" in other
        and not (config.depthwise or config.patch)
    ):
        yield Companion("dx_turned", keys | {"turned": True})
    parts = {"a": "bf16", "b": "bf16", "out": "fp32"}  # that fp32 is split into
    yield Companion("dw", {"op": f"conv{rank}_filter_grad", "dtype": dtype if form.size == 2 else parts})
