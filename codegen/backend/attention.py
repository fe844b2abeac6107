"""Turns SDPA into our attention, before autograd has split it into a forward pass and a backward one."""

import operator
import types
from typing import Any

import torch

from cutlass_codegen.runtime import Error
from cutlass_codegen.runtime.core.errors import log
from cutlass_codegen.runtime.ops.attention.infer import MAX_HEAD_DIM
from cutlass_codegen.runtime.torch.autocast import autocast

from .kernels import Kernels, LeftError, check_sizes
from .values import same

_TORCHS = torch.nn.functional.scaled_dot_product_attention
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward  # which a graph has whole


def replace_attention(graph: Any, kernels: Kernels) -> None:
    def attention(*arguments: Any, shared: Any = None, **keywords: Any) -> Any:
        """It runs while the graph is traced, when the types are known, autocast's included."""
        try:
            if shared:
                return _ours(
                    kernels,
                    arguments[0],
                    *(x.squeeze(2) for x in shared),
                    *arguments[3:7],
                    **keywords | {"enable_gqa": True},
                )
            return _ours(kernels, *arguments, **keywords)
        except (LeftError, Error) as reason:
            log.info("SDPA is left to Inductor: %s.", str(reason).rstrip("."))
            return _TORCHS(*arguments, **keywords)

    # The same code, in which that one name means ours.
    scope = _MULTI_HEAD.__globals__ | {"scaled_dot_product_attention": attention}
    copy = scope[_MULTI_HEAD.__name__] = types.FunctionType(_MULTI_HEAD.__code__, scope, None, _MULTI_HEAD.__defaults__)

    def multi_head(*arguments: Any, **keywords: Any) -> Any:
        return copy(*arguments, **keywords)

    for module in (x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=_TORCHS):
            if len(shared := [x for repeated in node.args[1:3] if (x := _before_repeating(repeated, node))]) == 2:
                node.update_kwarg("shared", tuple(shared))
            node.target = attention
        for node in module.graph.find_nodes(op="call_function", target=_MULTI_HEAD):
            node.target = multi_head
        module.recompile()


def _before_repeating(node: Any, user: Any) -> Any:
    """The `[batch, head, 1, position, channel]` whose heads a model has copied for each of a group's queries."""
    if not (node.target == "reshape" and node.args[0].target == "expand"):
        return None
    source, between = node.args[0].args[0], node
    before, after = (x.meta["example_value"].shape for x in (source, node))
    while (between := between.next) is not user:
        if str(between.target).endswith("_") or between.target in (operator.setitem, operator.iadd, operator.imul):
            return None  # it may have changed one of the two
    alike = (len(before), len(after)) == (5, 4) and same((*before[:1], *before[2:]), (after[0], 1, *after[2:]))
    return source if alike and same(node.args[0].meta["example_value"].shape[:2], before[:2]) else None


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
    if torch._C._are_functorch_transforms_active():
        raise LeftError("it is under a transform of torch.func")
    q, k, v = autocast(query, key, value)
    check_sizes((q, k, v))
    if {q.ndim, k.ndim, v.ndim} != {4} or q.shape[0] != k.shape[0]:
        raise LeftError("its arrays are not [batch, head, position, channel] alike")
    if not (enable_gqa or k.shape[1] in (1, q.shape[1])):  # torch broadcasts a lone head
        raise LeftError("its keys have neither one head nor one for each of the queries'")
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
