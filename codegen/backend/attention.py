"""Turns SDPA into our attention, before autograd has split it into a forward pass and a backward one."""

from typing import Any

import torch

from cutlass_codegen.runtime import Error
from cutlass_codegen.runtime.core.errors import log
from cutlass_codegen.runtime.ops.attention.infer import MAX_HEAD_DIM
from cutlass_codegen.runtime.torch.autocast import autocast

from .kernels import Kernels, LeftError

_TORCHS = torch.nn.functional.scaled_dot_product_attention


def replace_attention(graph: Any, kernels: Kernels) -> None:
    def attention(*arguments: Any, **keywords: Any) -> Any:
        """It runs while the graph is traced, when the types are known, autocast's included."""
        try:
            return _ours(kernels, *arguments, **keywords)
        except (LeftError, Error) as reason:
            log.info("SDPA is left to Inductor: %s.", str(reason).rstrip("."))
            return _TORCHS(*arguments, **keywords)

    for module in (x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=_TORCHS):
            node.target = attention
        module.recompile()


def _ours(
    kernels: Kernels,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v = autocast(query, key, value)
    if {q.ndim, k.ndim, v.ndim} != {4} or q.shape[0] != k.shape[0] or (q.shape[1] != k.shape[1] and not enable_gqa):
        raise LeftError("its arrays are not [batch, head, position, channel] alike")
    if q.dtype not in (torch.float16, torch.bfloat16) or any(
        x.shape[3] % 8 or x.shape[3] > MAX_HEAD_DIM for x in (q, v)
    ):
        raise LeftError(f"it is not in 16 bits, with head sizes that are multiples of 8 up to {MAX_HEAD_DIM}")
    scale, dropout_p = None if scale is None else float(scale), float(dropout_p)  # which fixes them in the graph
    options: dict[str, Any] = {
        "causal": "top_left" if is_causal else False,
        "scale": scale,
        "dropout": dropout_p or None,
    }
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        options["mask"] = attn_mask
    elif attn_mask is not None:
        options |= {"score": "s + bias[b, h, i, j]", "bias": attn_mask.expand(*q.shape[:3], k.shape[2])}
    kernels.plan("attention", q, k, v, **options | {"seed": 0 if dropout_p else None})
    # As in torch, the result has the order in memory that q has.
    if 0 < q.stride(1) < q.stride(2):
        return kernels.wrapped.attention(q, k, v, out_layout="bshd", **options).transpose(1, 2)
    return kernels.wrapped.attention(q, k, v, **options)
