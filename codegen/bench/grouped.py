"""One grouped or mixture-of-experts product: its inputs, its peers, a check against float64, and then the timing."""

import ctypes
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.formats import Format

from .. import reference
from ..errors import CheckError
from . import timing
from .report import Result
from .workloads import GroupedWorkload

ROUTINGS = 16  # of a workload that sorts its tokens


class Inputs:
    def __init__(self, workload: GroupedWorkload) -> None:
        self.workload = w = workload
        random = functools.partial(torch.randn, dtype=getattr(torch, DTYPES[w.dtype].array_name), device="cuda")
        self.x, self.out = random(w.tokens, w.k), random(w.tokens, w.n)
        self.w = (random(w.experts, w.k, w.n) if w.sorts else random(w.experts, w.n, w.k).mT).mul_(w.k**-0.5)
        odds = torch.arange(1, w.experts + 1, device="cuda") ** -float(w.skewed)  # Zipf's law, or uniform
        self.routings = [odds.multinomial(w.tokens, replacement=True) for _ in range(ROUTINGS if w.sorts else 1)]
        if not w.sorts:
            even = torch.arange(w.tokens, device="cuda") * w.experts // w.tokens
            self.routings = [self.routings[0].sort().values if w.skewed else even]
        self.ends = self.routings[0].bincount(minlength=w.experts).cumsum(0).int()

    @property
    def read_bytes(self) -> int:
        return int(self.x.nbytes + self.w.nbytes)

    def ours(self, call: Callable[..., Any], routing: int = 0) -> Any:
        return call(self.x, self.w, self.routings[routing] if self.workload.sorts else self.ends, out=self.out)

    def check(self, call: Callable[..., Any]) -> None:
        self.out.fill_(math.nan)
        self.ours(call)
        dtype, weights = self.workload.dtype, lambda expert: self.w[expert].double()
        arguments: Any = (self.routings[0], self.out.shape, epilogue.parse(None), {}, dtype, Format(dtype, dtype))
        worst = reference.worst(self.out.double(), reference.grouped(self.x.double(), weights, *arguments), dtype)
        if worst.ratio > 1:
            label = self.workload.label
            raise CheckError(f"{label}: {list(worst.at)} is {worst.got}, not {worst.expected}. It was not timed.")

    def batched_sgemm(self) -> timing.Call:
        """cuBLAS with a pointer triple for each token. It is column-major, so it computes the transposes."""
        w, rows = self.workload, torch.arange(self.workload.tokens, device="cuda")
        picked = ((self.w, self.routings[0]), (self.x, rows), (self.out, rows))
        tables = [x.data_ptr() + index * x.stride(0) * x.itemsize for x, index in picked]
        one, zero = (ctypes.byref(ctypes.c_float(x)) for x in (1, 0))
        sgemm = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}").cublasSgemmBatched

        def call(_: int) -> None:
            handle, a, b, c = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), *(x.data_ptr() for x in tables)))
            if status := sgemm(handle, 0, 0, w.n, 1, w.k, one, a, w.n, b, w.k, zero, c, w.n, w.tokens):
                raise CheckError(f"cublasSgemmBatched failed with status {status}.")

        return call


def _op(workload: GroupedWorkload) -> str:
    return "moe_gemm" if workload.sorts else "grouped_gemm"


def kernels(library: Library, workload: GroupedWorkload) -> list[str | None]:
    return [Inputs(workload).ours(functools.partial(library.plan, _op(workload))).kernel]


def measure(library: Library, workload: GroupedWorkload) -> Result:
    sets, call = timing.rotation(lambda: Inputs(workload)), getattr(library, _op(workload))
    sets[0].check(call)
    report = sets[0].ours(functools.partial(library.plan, _op(workload)))
    peers: dict[str, timing.Call] = {"grouped_mm": lambda i: torch._grouped_mm(sets[i].x, sets[i].w, offs=sets[i].ends)}
    if workload.sorts or workload.dtype != "bf16":
        peers = {"read_weights": lambda i: sets[i].w.sum()}
    if workload.sorts and workload.dtype == "fp32":
        peers["sgemm_batched"] = sets[0].batched_sgemm()
    ours = [functools.partial(lambda run, i: sets[i].ours(call, run), run) for run in range(len(sets[0].routings))]
    times = timing.microseconds([*peers.values(), *ours], len(sets), report.estimated_us)
    (peer, peer_us), *others = zip(peers, times, strict=False)
    mean, worst = statistics.mean(times[len(peers) :]), max(times[len(peers) :])
    rates = 2 * workload.tokens * workload.k * workload.n / mean / 1e6, sets[0].read_bytes / mean / 1e3
    most = worst if len(ours) > 1 else None
    return Result(
        workload.suite, workload.label, str(report.kernel), mean, peer, peer_us, *rates, dict(others), max_us=most
    )
