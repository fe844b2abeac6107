"""One attention workload: its inputs, its peers, a check against float64, and then the timing."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.ops.attention_arguments import window_of

from .. import reference
from ..errors import CheckError, UsageError
from . import timing
from .report import Result
from .workloads import AttentionWorkload

PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}


class Inputs:
    def __init__(self, workload: AttentionWorkload) -> None:
        self.workload = w = workload
        random = functools.partial(torch.randn, dtype=getattr(torch, DTYPES[w.dtype].array_name), device="cuda")
        self.q = random(w.batch, w.heads, w.queries, w.head_dim)
        self.k, self.v = (random(w.batch, w.heads // w.group, w.keys, w.head_dim) for _ in "kv")
        self.out = torch.empty_like(self.q)
        self.causal = w.causal and "top_left"  # as torch aligns it

    @property
    def read_bytes(self) -> int:
        return int(self.q.nbytes + self.k.nbytes + self.v.nbytes)

    @functools.cached_property
    def _paged(self) -> tuple[Any, Any, dict[str, Any]]:
        """The same keys, in pages that lie in a random order."""
        w = self.workload
        places = torch.randperm(w.batch * w.keys // w.page, device="cuda")

        def pool(x: Any) -> Any:
            return x.unflatten(2, (-1, w.page)).transpose(1, 2).flatten(0, 1)[places.argsort()].contiguous()

        lengths = torch.full((w.batch,), w.keys, dtype=torch.int32, device="cuda")
        return pool(self.k), pool(self.v), {"page_table": places.view(w.batch, -1).int(), "kv_lengths": lengths}

    def ours(self, attend: Callable[..., Any], paged: bool = False) -> Any:
        k, v, options = self._paged if paged else (self.k, self.v, {})
        return attend(self.q, k, v, causal=self.causal, out=self.out, **options)

    def peer(self, name: str) -> Any:
        w, attend = self.workload, torch.nn.functional.scaled_dot_product_attention
        with sdpa_kernel(PEERS[name]):
            return attend(self.q, self.k, self.v, is_causal=w.causal, enable_gqa=w.group > 1)

    def runs(self, name: str) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                self.peer(name)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        return True

    def check(self, library: Library, paged: bool) -> None:
        self.out.fill_(math.nan)
        self.ours(library.attention, paged)
        w, plain = self.workload, epilogue.parse(None, epilogue.SCORE)
        problem = reference.Attention(self.q, self.k, self.v, w.dtype, window_of(self.causal, None), None, plain, {})
        worst, _ = problem.worst(self.out)
        if worst.ratio > 1:
            raise CheckError(f"{w.label}: {list(worst.at)} is {worst.got}, not {worst.expected}. It was not timed.")


def kernels(library: Library, workload: AttentionWorkload) -> list[str | None]:
    inputs, plan = Inputs(workload), functools.partial(library.plan, "attention")
    return [inputs.ours(plan, paged).kernel for paged in {False, bool(workload.page)}]


def measure(library: Library, workload: AttentionWorkload, wanted: Iterable[str] = PEERS) -> Result:
    sets = timing.rotation(lambda: Inputs(workload))
    peers = [name for name in wanted if sets[0].runs(name)]
    if not peers:
        raise UsageError(f"neither of torch's fused kernels runs {workload.label}.")
    calls: dict[str, timing.Call] = {"ours": lambda index: sets[index].ours(library.attention)}
    calls |= {name: functools.partial(lambda name, index: sets[index].peer(name), name) for name in peers}
    sets[0].check(library, paged=False)
    if workload.page:
        sets[0].check(library, paged=True)
        for inputs in sets:  # builds the pages before a capture
            inputs.ours(library.attention, paged=True)
        calls["paged"] = lambda index: sets[index].ours(library.attention, paged=True)
    report = sets[0].ours(functools.partial(library.plan, "attention"))
    times = dict(zip(calls, timing.microseconds(list(calls.values()), len(sets), report.estimated_us), strict=True))
    ours, peer = times.pop("ours"), times.pop(peers[0])
    rates = workload.flops / ours / 1e6, (sets[0].read_bytes + sets[0].out.nbytes) / ours / 1e3
    kernel = f"{report.kernel}, {report.schedule}"
    return Result(workload.suite, workload.label, kernel, ours, peers[0], peer, *rates, times, unit="ms")
