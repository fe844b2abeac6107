"""Cross-entropy over a linear layer's logits, which are never all in memory."""

import math
from typing import Any

import torch

from ..core.errors import ArgumentError, ArgumentTypeError
from ..integers import round_up
from ..library import Library
from . import registry
from .autocast import autocast
from .custom_ops import NAMESPACE
from .ops import Wrapped, wrap
from .training import refuse_second_derivatives

_PARTS = 8  # of the vocabulary. The backward pass holds the logits' gradient for one at a time.
_LEAST_COLUMNS = 1024
_INPUTS = "str library, Tensor x, Tensor w, Tensor? bias, Tensor target, float? softcap"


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
    lse, picked = _totals(wrap(kernels)._key, x.reshape(len(flat), x.shape[-1]), w, bias, flat, softcap)
    counts, known = flat != ignore_index, (flat >= 0) & (flat < len(w))
    losses = torch.where(counts, torch.where(known, lse - picked, math.nan), 0.0)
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


def _logit(bias: Any, softcap: float | None) -> tuple[str, dict[str, Any]]:
    """The statement that sets `z`, and its operands."""
    z = "acc" if bias is None else "(acc + bias[n])"
    operands = {name: x for name, x in {"bias": bias, "cap": softcap}.items() if x is not None}
    return f"z = {z if softcap is None else f'cap * tanh({z} / cap)'}", operands


def _gemm(library: str, *arrays: Any, **options: Any) -> Any:
    with torch.no_grad():
        return registry.serve(library, "", lambda kernels: kernels.gemm(*arrays, **options))


def _find_totals(library: str, x: Any, w: Any, bias: Any, target: Any, softcap: float | None) -> tuple[Any, Any]:
    logit, operands = _logit(bias, softcap)
    program = f"{logit}; lse[m] = logsumexp(z); picked[m] = sum(where(n == target[m], z, 0))"
    return (*_gemm(library, x, w.T, epilogue=program, target=target, **operands),)


def _new_gradients(_: str, x: Any, w: Any, bias: Any, *rest: Any) -> list[Any]:
    """One that is not wanted is empty."""
    arrays = (x, x.dtype), (w, w.dtype), (bias, torch.float32)
    return [
        x.new_empty(y.shape if wanted else 0, dtype=dtype) for (y, dtype), wanted in zip(arrays, rest[-1], strict=True)
    ]


def _find_gradients(*arguments: Any) -> list[Any]:
    """Each part's logits are computed again, and become their gradient in the same kernel."""
    library, x, w, bias, target, softcap, lse, d_lse, d_picked, (of_x, of_w, of_bias) = arguments
    d_x, d_w, d_bias = _new_gradients(*arguments)
    # A row that is ignored may have any logits.
    gradient = "where(d_lse[m], d_lse[m] * exp(z - lse[m]), 0) + where(classes[n] == target[m], d_picked[m], 0)"
    gradient = gradient if softcap is None else f"({gradient}) * (1 - (z / cap) ** 2)"
    rows = {"target": target, "lse": lse, "d_lse": d_lse, "d_picked": d_picked}
    classes, step = (
        torch.arange(len(w), dtype=torch.int32, device=x.device),
        round_up(len(w), _PARTS * _LEAST_COLUMNS) // _PARTS,
    )
    buffer, so_far = x.new_empty(len(x), min(step, round_up(len(w), 64))), None
    for start in range(0, len(w), step):
        part = slice(start, start + step)
        (logit, operands), d = _logit(None if bias is None else bias[part], softcap), buffer[:, : len(w[part])]
        program = f"{logit}; d = {gradient}; {'d_bias[n] = sum(d); ' * of_bias}d"
        out = {"out": d, "d_bias": d_bias[part]} if of_bias else d
        _gemm(library, x, w[part].T, epilogue=program, out=out, classes=classes[part], **rows, **operands)
        if of_w:
            _gemm(library, d.T, x, out=d_w[part])
        if of_x:  # which adds up in fp32, and is rounded once
            adding: dict[str, Any] = {} if so_far is None else {"epilogue": "acc + so_far[m, n]", "so_far": so_far}
            into = {"out": d_x} if start + step >= len(w) else {"out": so_far, "out_dtype": "fp32"}
            so_far = _gemm(library, d, w[part], **adding, **into)
    return [d_x, d_w, d_bias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.library, *arrays, ctx.softcap = inputs
    ctx.wanted = [x is not None and x.requires_grad for x in arrays[:3]]
    ctx.save_for_backward(*arrays, output[0])


def _go_back(ctx: Any, d_lse: Any, d_picked: Any) -> tuple[Any, ...]:
    refuse_second_derivatives("linear_cross_entropy")
    *arrays, lse = ctx.saved_tensors
    found = _gradients(ctx.library, *arrays, ctx.softcap, lse, d_lse, d_picked, ctx.wanted)
    return None, *(x if wanted else None for x, wanted in zip(found, ctx.wanted, strict=True)), None, None


_totals = torch.library.custom_op(
    f"{NAMESPACE}::logit_totals", _find_totals, mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
_totals.register_fake(lambda _, x, *rest: (*(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(2)),))
_totals.register_autograd(_go_back, setup_context=_save)
_gradients = torch.library.custom_op(
    f"{NAMESPACE}::logit_gradients",
    _find_gradients,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor lse, Tensor d_lse, Tensor d_picked, bool[] wanted) -> Tensor[]",
)
_gradients.register_fake(_new_gradients)
