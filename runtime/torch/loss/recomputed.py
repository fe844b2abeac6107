"""The loss from each row's totals alone. Its backward pass computes the logits again, so it takes four products."""

import math
from typing import Any

import torch

from ...integers import round_up
from .. import registry
from ..custom_ops import NAMESPACE
from ..training import refuse_second_derivatives

_PARTS = 8  # of the vocabulary. The backward pass holds the logits' gradient for one at a time.
_LEAST_COLUMNS = 1024
INPUTS = "str library, Tensor x, Tensor w, Tensor? bias, Tensor target, float? softcap"
TOTALS = "lse[m] = logsumexp(z); picked[m] = sum(where(n == target[m], z, 0))"


def logit_of(bias: Any, softcap: float | None) -> tuple[str, dict[str, Any]]:
    """The statement that sets `z`, and its operands."""
    z = "acc" if bias is None else "(acc + bias[n])"
    operands = {name: x for name, x in {"bias": bias, "cap": softcap}.items() if x is not None}
    return f"z = {z if softcap is None else f'cap * tanh({z} / cap)'}", operands


def gemm(library: str, *arrays: Any, **options: Any) -> Any:
    with torch.no_grad():
        return registry.serve(library, "", lambda kernels: kernels.gemm(*arrays, **options))


def losses_of(lse: Any, picked: Any, target: Any, classes: int) -> Any:
    return torch.where((target >= 0) & (target < classes), lse - picked, math.nan)


def _find_totals(library: str, x: Any, w: Any, bias: Any, target: Any, softcap: float | None) -> tuple[Any, Any]:
    logit, operands = logit_of(bias, softcap)
    return (*gemm(library, x, w.T, epilogue=f"{logit}; {TOTALS}", target=target, **operands),)


def new_gradients(_: str, x: Any, w: Any, bias: Any, *rest: Any) -> list[Any]:
    """One that is not wanted is empty."""
    arrays = (x, x.dtype), (w, w.dtype), (bias, torch.float32)
    return [
        x.new_empty(y.shape if wanted else 0, dtype=dtype) for (y, dtype), wanted in zip(arrays, rest[-1], strict=True)
    ]


def _find_gradients(*arguments: Any) -> list[Any]:
    """Each part's logits are computed again, and become their gradient in the same kernel."""
    library, x, w, bias, target, softcap, lse, d_lse, d_picked, (of_x, of_w, of_bias) = arguments
    d_x, d_w, d_bias = new_gradients(*arguments)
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
        (logit, operands), d = logit_of(None if bias is None else bias[part], softcap), buffer[:, : len(w[part])]
        program = f"{logit}; d = {gradient}; {'d_bias[n] = sum(d); ' * of_bias}d"
        out = {"out": d, "d_bias": d_bias[part]} if of_bias else d
        gemm(library, x, w[part].T, epilogue=program, out=out, classes=classes[part], **rows, **operands)
        if of_w:
            gemm(library, d.T, x, out=d_w[part])
        if of_x:  # which adds up in fp32, and is rounded once
            adding: dict[str, Any] = {} if so_far is None else {"epilogue": "acc + so_far[m, n]", "so_far": so_far}
            into = {"out": d_x} if start + step >= len(w) else {"out": so_far, "out_dtype": "fp32"}
            so_far = gemm(library, d, w[part], **adding, **into)
    return [d_x, d_w, d_bias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.library, *arrays, ctx.softcap = inputs
    ctx.wanted = [x is not None and x.requires_grad for x in arrays[:3]]
    ctx.save_for_backward(*arrays, output[0])


def _go_back(ctx: Any, d_lse: Any, d_picked: Any) -> tuple[Any, ...]:
    refuse_second_derivatives("linear_cross_entropy")
    *arrays, lse = ctx.saved_tensors
    found = logit_gradients(ctx.library, *arrays, ctx.softcap, lse, d_lse, d_picked, ctx.wanted)
    return None, *(x if wanted else None for x, wanted in zip(found, ctx.wanted, strict=True)), None, None


logit_totals = torch.library.custom_op(
    f"{NAMESPACE}::logit_totals", _find_totals, mutates_args=(), schema=f"({INPUTS}) -> (Tensor, Tensor)"
)
logit_totals.register_fake(lambda _, x, *rest: (*(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(2)),))
logit_totals.register_autograd(_go_back, setup_context=_save)
logit_gradients = torch.library.custom_op(
    f"{NAMESPACE}::logit_gradients",
    _find_gradients,
    mutates_args=(),
    schema=f"({INPUTS}, Tensor lse, Tensor d_lse, Tensor d_picked, bool[] wanted) -> Tensor[]",
)
logit_gradients.register_fake(new_gradients)
