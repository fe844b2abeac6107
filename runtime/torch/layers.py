"""Linear and convolutional layers that run on our kernels."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ..quantized.weight import QuantizedWeight
from .autocast import autocast, autocast_dtype
from .ops import Wrapped

_Linear: Any = torch.nn.Linear
_Conv2d: Any = torch.nn.Conv2d
_Module: Any = torch.nn.Module


def _biased(bias: Any) -> dict[str, Any]:
    return {} if bias is None else {"epilogue": "acc + bias[n]", "bias": bias}


class _Dense(_Module):  # type: ignore[misc]
    """Its weight may have become `quantized`, which `state_dict` holds as the bytes of a weight file."""

    kernels: Wrapped
    quantized: QuantizedWeight | None

    @property
    def qweight(self) -> Any:
        """By this name, `peft` finds the device of a layer that has no `weight`."""
        if self.quantized is None:
            raise AttributeError("qweight")
        return self.quantized._words

    def matrix(self, weight: Any) -> Any:
        """As `[K, N]`."""
        return weight

    def forward(self, input: Any) -> Any:
        if self.quantized is None:
            input, weight, bias = autocast(input, self.weight, self.bias)
            return self.kernels.gemm(input, self.matrix(weight), **_biased(bias))
        dtype = autocast_dtype(input)
        input = input if dtype is None else input.to(self.quantized.dtype)
        return self.kernels.gemm(input, self.quantized, out_dtype=dtype, **_biased(self.bias))

    def _apply(self, convert: Any, *others: Any, **keywords: Any) -> Any:
        """A quantized weight follows to another device, and keeps its type."""
        if self.quantized is not None:
            self.quantized = self.quantized.to(convert(self.quantized._words.new_empty(0)).device)
        return super()._apply(convert, *others, **keywords)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized is not None:
            with tempfile.TemporaryDirectory() as folder:
                self.quantized.save(file := Path(folder) / "weight")
                destination[f"{prefix}quantized"] = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """One with no `quantized` leaves the weight as it is."""
        if self.quantized is not None and (stored := state.pop(f"{prefix}quantized", None)) is not None:
            with tempfile.TemporaryDirectory() as folder:
                stored.cpu().numpy().tofile(file := Path(folder) / "weight")
                weight = QuantizedWeight.load(file, device=self.quantized._words.device)
            if weight.shape == self.quantized.shape:
                self.quantized = weight
            else:
                others[-1].append(
                    f"{prefix}quantized is {list(weight.shape)}, and the layer's is {list(self.quantized.shape)}."
                )
        super()._load_from_state_dict(state, prefix, *others)


class Linear(_Dense, _Linear):  # type: ignore[misc]
    def matrix(self, weight: Any) -> Any:
        return weight.T


def __getattr__(name: str) -> Any:
    """`Conv1D` is the linear layer of GPT-2. It is made when it is asked for, since its base is in `transformers`."""
    if name != "Conv1D":
        raise AttributeError(name)
    from transformers.pytorch_utils import Conv1D

    return globals().setdefault(name, type(name, (_Dense, Conv1D), {"__module__": __name__}))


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
