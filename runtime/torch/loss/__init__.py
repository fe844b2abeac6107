"""Cross-entropy over a linear layer's logits, which are never all in memory."""

import math
from typing import Any

import torch

from ...core.errors import ArgumentError, ArgumentTypeError
from ...library import Library
from ..autocast import autocast
from ..ops import Wrapped, wrap
from .at_once import loss_and_gradients
from .recomputed import logit_totals, losses_of

_MANY_ROWS = 4096  # with fewer, adding each part's term to w's gradient would cost more than a fourth product


def linear_cross_entropy(
    kernels: Library | Wrapped,
    x: Any,
    w: Any,
    target: Any,
    *,
    bias: Any = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Any:
    """The loss of `x [..., K] @ w [vocabulary, K].T + bias` against `target [...]`, in fp32.

    With `softcap`, each logit `z` becomes `softcap * tanh(z / softcap)`. A target outside the vocabulary gives NaN.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"softcap must be a positive number or None, not {softcap!r}.")
    _check_arrays(x, w, target, bias)
    (x, w, bias), flat = autocast(x, w, bias), target.reshape(-1)
    inputs, counts = (
        (wrap(kernels)._key, x.reshape(len(flat), x.shape[-1]), w, bias, flat, softcap),
        flat != ignore_index,
    )
    wanted = [torch.is_grad_enabled() and y is not None and y.requires_grad for y in (x, w, bias)]
    # In fp16 the gradients need the scale that only comes with the backward pass.
    if reduction != "none" and any(wanted) and x.dtype != torch.float16 and len(flat) >= _MANY_ROWS:
        if reduction == "sum":
            return loss_and_gradients(*inputs, counts.float(), wanted)[0]
        mean = loss_and_gradients(*inputs, counts / counts.sum().clamp(min=1), wanted)[0]
        return torch.where(counts.any(), mean, math.nan)
    lse, picked = logit_totals(*inputs)
    losses = torch.where(counts, losses_of(lse, picked, flat, len(w)), 0.0)
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _check_arrays(x: Any, w: Any, target: Any, bias: Any) -> None:
    for name, array in {"x": x, "w": w, "target": target, "bias": x if bias is None else bias}.items():
        if not isinstance(array, torch.Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, and is a {type(array).__name__}.")
    if target.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"target is {target.dtype}, and must hold classes, in int32 or int64.")
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:] or not len(w):
        raise ArgumentError(
            f"x is {list(x.shape)} and w is {list(w.shape)}. They must be [..., K] and [vocabulary, K]."
        )
    if target.shape != x.shape[:-1]:
        raise ArgumentError(f"target has shape {list(target.shape)}, and x has rows of {list(x.shape[:-1])}.")
    if bias is not None and bias.shape != w.shape[:1]:
        raise ArgumentError(f"bias has shape {list(bias.shape)}, and must be [{len(w)}].")
