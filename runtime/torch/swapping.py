"""Moves a model's layers onto our kernels."""

import fnmatch
import types
from collections.abc import Sequence
from typing import Any

import torch

from ..core.errors import ArgumentError, log
from ..library import Library
from ..quantized.weight import QuantizedWeight
from ..scaled import Scaled
from . import layers as ours
from .ops import Wrapped, wrap

THEIRS = {("torch.nn.modules.linear", "Linear"), ("torch.nn.modules.conv", "Conv2d")}
THEIRS |= {("transformers.pytorch_utils", "Conv1D")}

Patterns = str | Sequence[str] | None


def swap(
    model: Any,
    kernels: Library | Wrapped,
    *,
    bits: int | None = None,
    group_size: int | None = 128,
    include: Patterns = None,
    exclude: Patterns = None,
) -> list[str]:
    """Moves a model's linear layers and `nn.Conv2d` onto our kernels, in place, and returns their names.

    With `bits`, the linear layers' weights are quantized, and the originals are dropped. A failure changes nothing.
    `include` and `exclude` are shell patterns for the names of layers, or of modules that hold them.
    """
    wrapped = wrap(kernels)
    if bits is not None and bits not in range(2, 9):
        raise ArgumentError(f"bits is {bits!r}, and a product takes 2 to 8.")
    layers, bypassed = {}, {child for parent in model.modules() for child in _bypassed_children(parent)}
    names = [name for name, _ in model.named_modules()]
    chosen = ({*names} if include is None else _matching("include", include, names)) - _matching(
        "exclude", exclude, names
    )
    for name, layer in model.named_modules():
        if name not in chosen:
            continue
        if (type(layer).__module__, type(layer).__name__) not in THEIRS:
            if any(x.ndim > 1 for x in layer.parameters(recurse=False)) and not hasattr(layer, "kernels"):
                log.info("swap leaves '%s' to torch: it is a %s.", name, type(layer).__name__)
            continue
        if reason := "torch's fused encoder layer never calls it" if layer in bypassed else _obstacle(layer, bits):
            log.warning("swap leaves '%s' to torch: %s.", name, reason)
        else:
            layers[name] = layer
    with torch.no_grad():
        dense = (x for name, x in layers.items() if x.weight.ndim == 2 and ".lora_" not in name)  # adapters are trained
        matrices = {x: x.weight.T if isinstance(x, torch.nn.Linear) else x.weight for x in dense}
        quantized = {x: wrapped.quantize(w, bits=bits, group_size=group_size) for x, w in matrices.items() if bits}
        for layer in layers.values():
            move(layer, wrapped, quantized.get(layer))
    return list(layers)


def _matching(option: str, patterns: Patterns, names: Sequence[str]) -> set[str]:
    """A pattern matches any run of a name's parts, as `q_proj` and `layers.0` do."""
    found = set[str]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        if not (matches := {name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            raise ArgumentError(f"{option} has {pattern!r}, which is the name of no part of the model.")
        found |= matches
    return found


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
    if bits and layer.weight.ndim == 2 and layer.weight.is_meta:
        return "its weight is offloaded, so it cannot be quantized"
    return ""


def _held_forwards(layer: Any) -> list[str]:
    """Where torch's own `forward` is held by `accelerate`, which calls it between its hooks and then puts it back."""
    own = types.MethodType(type(layer).forward, layer)
    names = ("forward", "_old_forward") if hasattr(layer, "_hf_hook") else ("forward",)
    return [name for name in names if vars(layer).get(name) == own]


def move(layer: Any, kernels: Wrapped, quantized: QuantizedWeight | Scaled | None) -> None:
    """Changing the class keeps parameters, hooks and sharing as they are."""
    kind = getattr(ours, type(layer).__name__)
    vars(layer).update(dict.fromkeys(_held_forwards(layer), types.MethodType(kind.forward, layer)))
    layer.__class__, layer.kernels = kind, kernels
    if kind is ours.Conv2d:
        layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
    else:
        layer.quantized, layer.weight = quantized, None if quantized else layer.weight
