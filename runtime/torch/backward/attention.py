"""The gradients of attention: it keeps the log-sum-exp, and `attention_backward` computes the weights again."""

from collections.abc import Sequence
from typing import Any

import torch

from ...dtypes import dtype_name
from ...epilogue import SCALARS, parse
from ...ops.attention.spec import SCORE
from ...ops.attention_backward import OPERATION, infer
from ..schemas import Variable
from ..training import Run, Training, by_key

_OPTION = "option:"  # before the keys of the options among what is kept


class AttentionTraining(Training):
    def forward(self, run: Run, library: str, kernel: str, flat: Sequence[Any], wanted: str) -> list[Any]:
        _, (_, k, v), named, _ = self.schema.restored(flat, Variable)
        infer.check_differentiable(named, dtype_name(k.dtype), v.shape[-1] if v.ndim else 0)
        return run(library, kernel, *self.schema.with_options(flat, return_lse=True))

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> dict[str, Any]:
        library, kernel, *flat, _ = inputs
        options, arrays, named, ctx.sms = self.schema.restored(flat, Variable)
        if kernel:  # whose config gives some options their defaults
            checked = self.custom.infer(library, kernel, flat)[1]
            options = options._replace(causal=checked.options.causal, score=checked.formula.text)
        kept = by_key(OPERATION, (None, *arrays, *output), named)
        return kept | {_OPTION + name: getattr(options, name) for name in infer.SHARED_OPTIONS}

    def gradients(self, kernels: Any, ctx: Any, kept: dict[str, Any], arrived: Sequence[Any]) -> dict[str, Any]:
        dout, dlse = arrived
        kept["_dout"] = torch.zeros_like(kept["_result"]) if dout is None else dout
        arrays, keys = tuple(kept.pop(f"_{name}") for name in OPERATION.arrays), sorted(ctx.wanted)
        shared = {name: kept.pop(_OPTION + name) for name in infer.SHARED_OPTIONS}
        options = infer.Options(**shared, wanted=" ".join(key.lstrip("_") for key in keys))
        named = kept if dlse is None else kept | {infer.DLSE: dlse}
        results = kernels._call(OPERATION, None, options, arrays, None, named, None, None, ctx.sms)
        kinds = dict(parse(options.score, SCORE).operands)
        return {key: _ending_in(kinds[key], x) if key in kinds else x for key, x in zip(keys, results, strict=True)}


def _ending_in(kind: str, gradient: Any) -> Any:
    """With the axes that its operand lacks first."""
    own, axes = "" if kind in SCALARS else kind, "bhij"[: gradient.ndim]
    return gradient.permute([axes.index(x) for x in (*(x for x in axes if x not in own), *own)])
