"""Our attention, in the form that `transformers` calls."""

from typing import Any

import torch

from ..core.errors import ArgumentError
from ..library import Library
from .ops import Wrapped, wrap

_UNSUPPORTED = ("s_aux", "position_bias", "head_mask")


def register_attention(kernels: Library | Wrapped, name: str = "cutlass_codegen") -> str:
    """Returns the name, for `attn_implementation=` or `model.set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    wrapped = wrap(kernels)

    def attend(
        module: Any, q: Any, k: Any, v: Any, attention_mask: Any, dropout: float = 0.0, **given: Any
    ) -> tuple[Any, None]:
        if dropout or any([given.get(key) is not None for key in _UNSUPPORTED]):  # noqa: C419
            raise ArgumentError(f"this attention has no dropout, {', '.join(_UNSUPPORTED)}. Use model.eval(), or sdpa.")
        causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        # As for torch's own kernel, there is no mask where this alignment makes one needless.
        options: dict[str, Any] = {
            "causal": "top_left" if causal and attention_mask is None and q.shape[2] > 1 else False
        }
        score = "s"
        if given.get("softcap"):
            score, options["cap"] = "cap * tanh(s / cap)", float(given["softcap"])
        if attention_mask is not None:
            options["mask"] = attention_mask[..., : k.shape[2]].expand(*q.shape[:3], k.shape[2])
            boolean = attention_mask.dtype == torch.bool
            score = f"where(mask[b, h, i, j], {score}, -inf)" if boolean else f"{score} + mask[b, h, i, j]"
        return wrapped.attention(q, k, v, out_layout="bshd", scale=given.get("scaling"), score=score, **options), None

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    return name
