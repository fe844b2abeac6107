"""The peers of attention's backward pass. Importing this imports torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime.library import Library

from ...bench.contest import Contest, Peers
from ..attention.bench import call_of
from .calls import of_forward
from .workloads import BackwardWorkload


class BackwardContest(Contest):
    """The peers are called below autograd, which would run them on the stream of their forward pass."""

    unit = "ms"

    def __init__(self, library: Library, workload: BackwardWorkload) -> None:
        plain, self._causal = call_of(workload), workload.causal
        call = of_forward(plain._replace(spec=plain.spec | {"gradients": ()}))
        super().__init__("attention_backward", call._replace(derive=None), workload.flops)
        _, q, k, v, out, lse = self.inputs.arrays
        library.attention(q, k, v, out=(out, lse), return_lse=True, **plain.options)

    def peers(self) -> Peers:
        return {"cudnn": self._cudnn(), "flash2": self._flash()}

    def _cudnn(self) -> Callable[[], Any]:
        dout, q, k, v, *_ = self.inputs.arrays
        out, lse, *sizes, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, self._causal
        )
        backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
        return functools.partial(backward, dout, q, k, v, out, lse, seed, offset, None, *sizes, 0.0, self._causal)

    def _flash(self) -> Callable[[], Any]:
        dout, q, k, v, *_ = self.inputs.arrays
        out, lse, *sizes, seed, offset, _ = torch.ops.aten._scaled_dot_product_flash_attention(
            q, k, v, 0.0, self._causal
        )
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
        return functools.partial(backward, dout, q, k, v, out, lse, *sizes, 0.0, self._causal, seed, offset)
