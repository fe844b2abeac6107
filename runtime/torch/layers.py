"""Linear and convolutional layers that run on our kernels."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ..quantized.weight import QuantizedWeight
from ..scaled import Scaled
from .autocast import autocast, autocast_dtype
from .ops import Wrapped

_Linear: Any = torch.nn.Linear
_Conv2d: Any = torch.nn.Conv2d
_Module: Any = torch.nn.Module


def _biased(bias: Any) -> dict[str, Any]:
    return {} if bias is None else {"epilogue": "acc + bias[n]", "bias": bias}


def beside(kernels: Wrapped, x: Any, weight: Any) -> Any:
    """Rows as a product takes them with this weight. Beside fp8, each finds its scales as it comes."""
    if not isinstance(weight, Scaled):
        return x
    return kernels.to_scaled(x, block=(1, 128 if weight.block[0] > 0 else -1))


class Quantized(_Module):  # type: ignore[misc]
    """Holds `[..., K, N]` in `quantized`. In `state_dict` that is the bytes of a weight file, or fp8 and its scales."""

    quantized: QuantizedWeight | Scaled | None

    @property
    def qweight(self) -> Any:
        """By this name, `peft` finds the device of a layer that has no `weight`."""
        if self.quantized is None:
            raise AttributeError("qweight")
        return self.quantized.values if isinstance(self.quantized, Scaled) else self.quantized._words

    def _apply(self, convert: Any, *others: Any, **keywords: Any) -> Any:
        """A quantized weight follows to another device, and keeps its type."""
        if (x := self.quantized) is not None:
            to = convert(self.qweight.new_empty(0, dtype=torch.int32)).device
            self.quantized = Scaled(x.values.to(to), x.scales.to(to), x.block) if isinstance(x, Scaled) else x.to(to)
        return super()._apply(convert, *others, **keywords)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.quantized, Scaled):
            destination.update({prefix + key: x for key, x in _as_stored(self.quantized).items()})
        elif self.quantized is not None:
            with tempfile.TemporaryDirectory() as folder:
                self.quantized.save(file := Path(folder) / "weight")
                destination[f"{prefix}quantized"] = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """One with no `quantized` leaves the weight as it is."""

        def fits(key: str, given: Any, own: Any) -> bool:
            if given.shape != own.shape:
                others[-1].append(f"{prefix}{key} is {list(given.shape)}, and the layer's is {list(own.shape)}.")
            return bool(given.shape == own.shape)

        if isinstance(self.quantized, Scaled):
            for key, own in _as_stored(self.quantized).items():
                if (stored := state.pop(prefix + key, None)) is not None and fits(key, stored, own):
                    own.copy_(stored)
        elif self.quantized is not None and (stored := state.pop(f"{prefix}quantized", None)) is not None:
            with tempfile.TemporaryDirectory() as folder:
                stored.cpu().numpy().tofile(file := Path(folder) / "weight")
                weight = QuantizedWeight.load(file, device=self.qweight.device)
            self.quantized = weight if fits("quantized", weight, self.quantized) else self.quantized
        super()._load_from_state_dict(state, prefix, *others)


def _as_stored(weight: Scaled) -> dict[str, Any]:
    return {"quantized": weight.values.mT, "quantized_scales": weight.scales.mT}


class _Dense(Quantized):
    kernels: Wrapped

    def matrix(self, weight: Any) -> Any:
        """As `[K, N]`."""
        return weight

    def forward(self, input: Any) -> Any:
        if self.quantized is None:
            input, weight, bias = autocast(input, self.weight, self.bias)
            return self.kernels.gemm(input, self.matrix(weight), **_biased(bias))
        dtype = autocast_dtype(input)
        if isinstance(self.quantized, Scaled):
            rows = beside(self.kernels, input.reshape(-1, input.shape[-1]), self.quantized)
            out = self.kernels.gemm(rows, self.quantized, out_dtype=dtype or input.dtype, **_biased(self.bias))
            return out.view(*input.shape[:-1], out.shape[-1])
        input = input if dtype is None else input.to(self.quantized.dtype or dtype)
        return self.kernels.gemm(input, self.quantized, out_dtype=dtype, **_biased(self.bias))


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
