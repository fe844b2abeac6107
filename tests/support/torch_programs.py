"""Runs an epilogue's text as Python, on torch's own functions. So torch's autograd says what its gradients are."""

import functools
import math
import re

import torch
from torch.nn import functional


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def _on_tensors(function):
    def call(*arguments):
        like = next((x for x in arguments if torch.is_tensor(x) and x.is_floating_point()), None)
        dtype = torch.float64 if like is None else like.dtype
        return function(*(torch.as_tensor(x, dtype=dtype) for x in arguments))

    return call


_SAME = "tanh sigmoid exp exp2 log sqrt rsqrt abs erf sin cos round floor clamp"
_FUNCTIONS = {
    **{name: getattr(torch, name) for name in _SAME.split()},
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "silu", "hardswish", "softplus")},
    "round_fp16": lambda x: x + (x.half() - x).detach(),
    "round_bf16": lambda x: x + (x.bfloat16() - x).detach(),
    "normal_cdf": torch.special.ndtr,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "max": torch.maximum,
    "min": torch.minimum,
}
_REDUCTIONS = {"sum": (torch.sum, 0), "max": (torch.amax, -math.inf), "min": (torch.amin, math.inf)}
_REDUCTIONS["logsumexp"] = torch.logsumexp, -math.inf


class _Array:
    def __init__(self, values):
        self.values = values

    def __getitem__(self, indices):
        """A vector's or a matrix's own axes may be broadcast."""
        indices = indices if isinstance(indices, tuple) else (indices,)
        if not (indices and self.values.ndim):
            return self.values.reshape(())
        sizes = self.values.shape[-len(indices) :]
        places = (index * (size > 1) for index, size in zip(indices[::-1], sizes[::-1], strict=False))
        return self.values[(..., *[*places][::-1])]


def _rotate_half(columns, x, width, period=None):
    n, period = torch.arange(columns), period or width
    first, inside = n % period < width // 2, n % period < width
    partners = (x + torch.zeros_like(n))[..., torch.where(inside, n + torch.where(first, width, -width) // 2, n)]
    return torch.where(inside, torch.where(first, -partners, partners), 0)


def _reduced(function, x, index):
    function, identity = _REDUCTIONS[function]
    if "//" not in index:
        return function(x, {"m": -1, "n": -2, "()": (-2, -1)}[index])
    block = int(index.split("//")[1])
    return function(functional.pad(x, (0, -x.shape[-1] % block), value=identity).unflatten(-1, (-1, block)), -1)


def run(source, acc, operands):
    """The outputs by name, in the type of `acc [..., M, N]`."""
    source = source.replace("acc[2 * n]", "even").replace("acc[2 * n + 1]", "odd")
    rows, columns = acc.shape[-2], acc.shape[-1] // (2 if re.search(r"\b(gate|even|odd)\b", source) else 1)
    zeros, rotate = acc.new_zeros(*acc.shape[:-1], columns), functools.partial(_rotate_half, columns)
    names = {name: _on_tensors(x) for name, x in _FUNCTIONS.items()}
    names |= {name: _Array(x) if torch.is_tensor(x) else x for name, x in operands.items()}
    names |= {"acc": acc, "gate": acc[..., :columns], "up": acc[..., columns:], "even": acc[..., ::2]}
    names |= {"odd": acc[..., 1::2], "rotate_half": rotate, "rotate_pairs": lambda x: rotate(x, 2)}
    source = re.sub(r"\((n < 21|m % 3 == 1|n == target\[m\])\)", r"(1 * (\1))", source)
    outputs = {}
    with torch.device(acc.device):
        names |= {"m": torch.arange(rows)[:, None], "n": torch.arange(columns)[None]}
        for statement in (x.strip() for line in source.splitlines() for x in line.partition("#")[0].split(";")):
            name, index, value = re.fullmatch(r"(?:(\w+)(?:\[([^=]*)\])? = )?(.*)", statement).groups()
            if name and not index:
                names[name] = eval(value, names)
            elif index in (None, "m, n"):
                outputs[name or "out"] = zeros + eval(value, names)
            else:
                function, _, value = value.partition("(")
                outputs[name] = _reduced(function, zeros + eval(f"({value}", names), index)
                names[name] = _Array(outputs[name])
    return outputs
