"""A loss that is one number, together with its gradients. The backward pass only scales those."""

from typing import Any

import torch

from ...integers import round_up
from ..custom_ops import NAMESPACE, is_traced
from ..training import refuse_second_derivatives
from .recomputed import INPUTS, TOTALS, gemm, logit_gradients, logit_of, losses_of, new_gradients

_ROW_PARTS = 5  # It holds the logits of one at a time.


def _new_results(*arguments: Any) -> list[Any]:
    x = arguments[1]
    return [*(x.new_empty(shape, dtype=torch.float32) for shape in ((), x.shape[:1])), *new_gradients(*arguments)]


def _find_all(*arguments: Any) -> list[Any]:
    """The weighted sum of the losses, each row's log-sum-exp, and the gradients, in three products."""
    library, x, w, bias, target, softcap, weights, (of_x, of_w, of_bias) = arguments
    (_, lse, d_x, d_w, d_bias), (logit, operands) = _new_results(*arguments), logit_of(bias, softcap)
    picked, step = torch.empty_like(lse), round_up(len(x), _ROW_PARTS * 256) // _ROW_PARTS
    # The logits wait in fp16, which is the finer of the two, and the target's own is not rounded at all.
    gradient = "where(n == target[m], exp(picked[m] - lse[m]) - 1, exp(acc + z[m, n] - lse[m]))"
    gradient = gradient if softcap is None else f"{gradient} * (1 - (z[m, n] / cap) ** 2)"
    program = f"d = where(weight[m], weight[m] * {gradient}, 0); {'d_bias[n] = sum(d); ' * of_bias}d"
    buffer, nothing = x.new_empty(step, round_up(len(w), 64))[:, : len(w)], x.new_empty(0, len(w), dtype=torch.bfloat16)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        d, totals = buffer[: len(x[part])], {"lse": lse[part], "picked": picked[part]}
        z, rows = d.view(torch.float16 if d.itemsize == 2 else d.dtype), {"target": target[part]}
        gemm(library, x[part], w.T, epilogue=f"{logit}; {TOTALS}; z", out={"out": z, **totals}, **rows, **operands)
        rows |= totals | {"weight": weights[part], "z": z} | ({} if softcap is None else {"cap": softcap})
        found = gemm(library, nothing.new_empty(len(d), 0), nothing, epilogue=program, out=d, **rows)
        if of_x:
            gemm(library, d, w, out=d_x[part])
        if of_w:
            gemm(library, d.T, x[part], out=d_w, **({"epilogue": "acc + so_far[m, n]", "so_far": d_w} if start else {}))
        if of_bias:
            d_bias = d_bias + found.d_bias if start else found.d_bias
    losses = torch.where(weights != 0, weights * losses_of(lse, picked, target, len(w)), 0.0)
    return [losses.sum(), lse, d_x, d_w, d_bias]


def _scaled(library: str, x: Any, scale: Any) -> Any:
    """In place. torch's own takes three times as long where the two types differ."""
    a, b = (x.new_empty(size, 0, dtype=torch.bfloat16) for size in x.shape)
    return gemm(library, a, b.T, epilogue="acc + x[m, n] * scale[()]", x=x, scale=scale, out=x)


def _save_all(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    ctx.library, *arrays, ctx.softcap, weights, ctx.wanted = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*arrays, output[1], weights)
    ctx.found = output[2:]


def _scale(ctx: Any, arrived: list[Any]) -> tuple[Any, ...]:
    """The gradients are handed over, to save a copy of w's. So a second backward pass finds them again."""
    refuse_second_derivatives("linear_cross_entropy")
    (*arrays, lse, weights), scale, found, ctx.found = ctx.saved_tensors, arrived[0], ctx.found, None
    if found is None:
        weights = torch.where(weights != 0, weights * scale, 0.0)
        found = logit_gradients(ctx.library, *arrays, ctx.softcap, lse, weights, -weights, ctx.wanted)
    else:
        found = [x * scale if is_traced(x) or x.ndim < 2 else _scaled(ctx.library, x, scale) for x in found]
    return None, *(x if wanted else None for x, wanted in zip(found, ctx.wanted, strict=True)), *[None] * 4


loss_and_gradients = torch.library.custom_op(
    f"{NAMESPACE}::loss_and_gradients",
    _find_all,
    mutates_args=(),
    schema=f"({INPUTS}, Tensor weights, bool[] wanted) -> Tensor[]",
)
loss_and_gradients.register_fake(_new_results)
loss_and_gradients.register_autograd(_scale, setup_context=_save_all)
