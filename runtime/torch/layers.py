"""Linear and convolutional layers that run on our kernels."""

import types
from typing import Any

import torch

from ..core.errors import ArgumentError, log
from ..library import Library
from ..quantized.weight import QuantizedWeight
from .autocast import autocast, autocast_dtype
from .ops import Wrapped, wrap

_Linear: Any = torch.nn.Linear
_Conv2d: Any = torch.nn.Conv2d


def _biased(bias: Any) -> dict[str, Any]:
    return {} if bias is None else {"epilogue": "acc + bias[n]", "bias": bias}


class Linear(_Linear):  # type: ignore[misc]
    kernels: Wrapped
    quantized: QuantizedWeight | None

    def forward(self, input: Any) -> Any:
        if self.quantized is None:
            input, weight, bias = autocast(input, self.weight, self.bias)
            return self.kernels.gemm(input, weight.T, **_biased(bias))
        dtype = autocast_dtype(input)
        input = input if dtype is None else input.to(self.quantized.dtype)
        return self.kernels.gemm(input, self.quantized, out_dtype=dtype, **_biased(self.bias))


class Conv2d(_Conv2d):  # type: ignore[misc]
    kernels: Wrapped

    def forward(self, input: Any) -> Any:
        input, weight, bias = autocast(input, self.weight, self.bias)
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return self.kernels.conv2d(input, weight, layout="nchw", **geometry, **_biased(bias))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The filter is channels-last, and safetensors takes only contiguous tensors."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and f"{prefix}weight" in destination:
            destination[f"{prefix}weight"] = destination[f"{prefix}weight"].contiguous()


_OURS: dict[Any, Any] = {_Linear: Linear, _Conv2d: Conv2d}


def swap(model: Any, kernels: Library | Wrapped, *, bits: int | None = None, group_size: int | None = 128) -> list[str]:
    """Moves a model's `nn.Linear` and `nn.Conv2d` onto our kernels, in place, and returns their names.

    With `bits`, the linear layers' weights are quantized, and the originals are dropped. A failure changes nothing.
    """
    wrapped = wrap(kernels)
    if bits is not None and bits not in range(2, 9):
        raise ArgumentError(f"bits is {bits!r}, and a product takes 2 to 8.")
    layers, bypassed = {}, {child for parent in model.modules() for child in _bypassed_children(parent)}
    for name, layer in model.named_modules():
        if type(layer) not in _OURS:
            continue
        if reason := "torch's fused encoder layer never calls it" if layer in bypassed else _obstacle(layer, bits):
            log.warning("swap leaves '%s' to torch: %s.", name, reason)
        else:
            layers[name] = layer
    with torch.no_grad():
        linear = [x for x in layers.values() if isinstance(x, _Linear)]
        quantized = {x: wrapped.quantize(x.weight.T, bits=bits, group_size=group_size) for x in linear if bits}
        for layer in layers.values():
            _move(layer, wrapped, quantized.get(layer))
    return list(layers)


def _bypassed_children(parent: Any) -> list[Any]:
    """Those whose weights torch hands to a fused kernel of its own, in inference."""
    fused = isinstance(parent, torch.nn.TransformerEncoderLayer) and getattr(parent.self_attn, "batch_first", False)
    return [parent.linear1, parent.linear2] if fused and parent.activation_relu_or_gelu else []


def _obstacle(layer: Any, bits: int | None) -> str:
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        return f"its padding_mode is '{layer.padding_mode}'"
    if "forward" in vars(layer) and not _held_forwards(layer):
        return "its forward has been replaced"
    if type(layer.weight.data) is not torch.Tensor:
        return f"its weight is a {type(layer.weight).__name__}"
    if bits and isinstance(layer, _Linear) and layer.weight.is_meta:
        return "its weight is offloaded, so it cannot be quantized"
    return ""


def _held_forwards(layer: Any) -> list[str]:
    """Where torch's own `forward` is held by `accelerate`, which calls it between its hooks and then puts it back."""
    own = types.MethodType(type(layer).forward, layer)
    names = ("forward", "_old_forward") if hasattr(layer, "_hf_hook") else ("forward",)
    return [name for name in names if vars(layer).get(name) == own]


def _move(layer: Any, kernels: Wrapped, quantized: QuantizedWeight | None) -> None:
    """Changing the class keeps parameters, hooks and sharing as they are."""
    ours = _OURS[type(layer)]
    vars(layer).update(dict.fromkeys(_held_forwards(layer), types.MethodType(ours.forward, layer)))
    layer.__class__, layer.kernels = ours, kernels
    if ours is Conv2d:
        layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
    else:
        layer.quantized, layer.weight = quantized, None if quantized else layer.weight
