"""Linear and convolutional layers that run on our kernels."""

from typing import Any

import torch

from ..core.errors import ArgumentError
from ..library import Library
from ..quantized.weight import QuantizedWeight
from .ops import Wrapped, wrap

_Linear: Any = torch.nn.Linear
_Conv2d: Any = torch.nn.Conv2d


def _biased(bias: Any) -> dict[str, Any]:
    return {} if bias is None else {"epilogue": "acc + bias[n]", "bias": bias}


class Linear(_Linear):  # type: ignore[misc]
    kernels: Wrapped
    quantized: QuantizedWeight | None

    def forward(self, x: Any) -> Any:
        weight = self.weight.T if self.quantized is None else self.quantized
        y = self.kernels.gemm(x[None] if x.dim() == 1 else x, weight, **_biased(self.bias))
        return y[0] if x.dim() == 1 else y


class Conv2d(_Conv2d):  # type: ignore[misc]
    kernels: Wrapped

    def forward(self, x: Any) -> Any:
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        y = self.kernels.conv2d(
            x[None] if x.dim() == 3 else x, self.weight, layout="nchw", **geometry, **_biased(self.bias)
        )
        return y[0] if x.dim() == 3 else y


def swap(model: Any, kernels: Library | Wrapped, *, bits: int | None = None, group_size: int | None = 128) -> list[str]:
    """Moves a model's `nn.Linear` and `nn.Conv2d` onto our kernels, in place, and returns their names.

    With `bits`, the linear layers' weights are quantized, and the originals are dropped. A failure changes nothing.
    """
    wrapped = wrap(kernels)
    layers = {
        name: x
        for name, x in model.named_modules()
        if type(x) is torch.nn.Linear or (type(x) is torch.nn.Conv2d and x.padding_mode == "zeros")
    }
    if bits is not None and bits not in range(2, 9):
        raise ArgumentError(f"bits is {bits!r}, and a product takes 2 to 8.")
    with torch.no_grad():
        linear = [x for x in layers.values() if isinstance(x, torch.nn.Linear)]
        quantized = {x: wrapped.quantize(x.weight.T, bits=bits, group_size=group_size) for x in linear if bits}
        for layer in layers.values():  # changing the class keeps parameters, hooks and sharing as they are
            layer.kernels = wrapped
            if isinstance(layer, torch.nn.Conv2d):
                layer.__class__, layer.weight.data = Conv2d, layer.weight.contiguous(memory_format=torch.channels_last)
            else:
                layer.__class__, layer.quantized = Linear, quantized.get(layer)
                layer.weight = None if bits else layer.weight
    return list(layers)
