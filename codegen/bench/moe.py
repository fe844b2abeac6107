"""One mixture-of-experts layer: its inputs, the same layer from torch's parts, a check, and then the timing."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.dtypes import DTYPES

from ..errors import CheckError
from . import timing
from .report import Result
from .workloads import MoeWorkload


class Inputs:
    def __init__(self, workload: MoeWorkload) -> None:
        self.workload = w = workload
        random = functools.partial(torch.randn, dtype=getattr(torch, DTYPES[w.dtype].array_name), device="cuda")
        self.x = random(w.tokens, w.width)
        self.w_in = random(w.experts, 2 * w.hidden, w.width).mul_(w.width**-0.5).mT
        self.w_out = random(w.experts, w.width, w.hidden).mul_(w.hidden**-0.5).mT
        logits, self.experts = torch.randn(w.tokens, w.experts, device="cuda").topk(w.top_k)
        self.weights = logits.softmax(-1).to(self.x.dtype)

    @property
    def read_bytes(self) -> int:
        return int(self.x.nbytes + self.w_in.nbytes + self.w_out.nbytes)

    def ours(self, call: Callable[..., Any]) -> Any:
        return call(self.x, self.w_in, self.w_out, self.experts, self.weights)

    def peer(self) -> Any:
        w = self.workload
        experts, order = self.experts.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(w.experts, device="cuda"), right=True, out_int32=True)
        gate, up = torch._grouped_mm(self.x[order // w.top_k], self.w_in, offs=ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, self.w_out, offs=ends)
        unsorted = torch.empty_like(results).index_copy_(0, order, results).view(w.tokens, w.top_k, -1)
        return torch.bmm(self.weights[:, None], unsorted)[:, 0]

    def check(self, library: Library) -> None:
        """Each element within what rounding the hidden rows, each expert's result and the sum can explain."""
        exact, spread = (torch.zeros_like(self.x, dtype=torch.float64) for _ in range(2))
        for expert in range(self.workload.experts):
            tokens, picks = (self.experts == expert).nonzero(as_tuple=True)
            gate, up = (self.x[tokens].double() @ self.w_in[expert].double()).chunk(2, -1)
            hidden, w_out = torch.nn.functional.silu(gate) * up, self.w_out[expert].double()
            weights, results = self.weights[tokens, picks, None].double(), hidden @ w_out
            exact[tokens] += weights * results
            spread[tokens] += weights * (results.abs() + 4 * (hidden**2 @ w_out**2).sqrt())
        wrong = ~((self.ours(library.moe) - exact).abs() <= torch.finfo(self.x.dtype).eps / 2 * (exact.abs() + spread))
        if wrong.any():
            raise CheckError(f"{self.workload.label}: {wrong.nonzero()[0].tolist()} is wrong. It was not timed.")


def kernels(library: Library, workload: MoeWorkload) -> list[str | None]:
    return [Inputs(workload).ours(functools.partial(library.plan, "moe")).kernel]


def measure(library: Library, workload: MoeWorkload) -> Result:
    sets = timing.rotation(lambda: Inputs(workload))
    sets[0].check(library)
    report, w = sets[0].ours(functools.partial(library.plan, "moe")), workload
    calls: list[timing.Call] = [lambda index: sets[index].peer(), lambda index: sets[index].ours(library.moe)]
    peer, ours = timing.microseconds(calls, len(sets), report.estimated_us)
    rates = 6 * w.tokens * w.top_k * w.width * w.hidden / ours / 1e6, sets[0].read_bytes / ours / 1e3
    return Result(w.suite, w.label, str(report.kernel), ours, "torch_parts", peer, *rates)
