"""The peers of a routed product, and of a whole layer, in `codegen bench`. Importing this imports torch."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch

from ...bench.contest import Contest, Peers, Run
from ...checks.calls import Array, Call
from ...errors import CheckError
from ...product.calls import plain_spec
from .calls import call
from .workloads import LayerWorkload, RoutedWorkload

ROUTINGS = 16


class RoutedContest(Contest):
    def __init__(self, workload: RoutedWorkload) -> None:
        w = workload
        super().__init__("moe_gemm", call(plain_spec(w.dtype, layout={"b": "row"}), vars(w)), 2 * w.tokens * w.k * w.n)
        routings = (self.inputs.make(self.inputs.call.arrays["experts"]) for _ in range(ROUTINGS - 1))
        self.runs += [functools.partial(self._routed, experts) for experts in routings]

    def peers(self) -> Peers:
        x, w, _ = self.inputs.arrays
        return {"read_weights": w.sum} | ({"sgemm_batched": self._batched_sgemm()} if x.dtype == torch.float32 else {})

    def _routed(self, experts: Any, multiply: Callable[..., Any]) -> Any:
        return multiply(*self.inputs.arrays[:2], experts, out=self.inputs.outputs[0])

    def _batched_sgemm(self) -> Callable[[], None]:
        """cuBLAS with a pointer triple for each token. It is column-major, so it computes the transposes."""
        (x, w, experts), out = self.inputs.arrays, self.inputs.outputs[0]
        (tokens, k), n, rows = x.shape, w.shape[2], torch.arange(len(x), device="cuda")
        picked = ((w, experts.long()), (x, rows), (out, rows))
        tables = [array.data_ptr() + index * array.stride(0) * array.itemsize for array, index in picked]
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        sgemm = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}").cublasSgemmBatched

        def multiply() -> None:
            handle, a, b, c = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), *(t.data_ptr() for t in tables)))
            if status := sgemm(handle, 0, 0, n, 1, k, one, a, n, b, k, zero, c, n, tokens):
                raise CheckError(f"cublasSgemmBatched failed with status {status}.")

        return multiply


class LayerContest(Contest):
    """The peer is the same layer from torch's parts."""

    def __init__(self, workload: LayerWorkload) -> None:
        w, picks = workload, (workload.tokens, workload.top_k)

        def experts(random: numpy.random.Generator) -> Any:
            return random.random((w.tokens, w.experts)).argsort()[:, : w.top_k]

        arrays = {
            "x": Array((w.tokens, w.width), w.dtype),
            "w_in": Array((w.experts, w.width, 2 * w.hidden), w.dtype, "col", w.width**-0.5),
            "w_out": Array((w.experts, w.hidden, w.width), w.dtype, "col", w.hidden**-0.5),
            "experts": Array(picks, "int64", draw=experts),
            "weights": Array(picks, w.dtype, draw=lambda random: random.dirichlet([4] * w.top_k, w.tokens)),
        }
        layer = Call({}, arrays, {}, {"out": arrays["x"]}, {})
        super().__init__("moe", layer, 6 * w.tokens * w.top_k * w.width * w.hidden)

    def peers(self) -> Peers:
        return {"torch_parts": self._from_parts}

    def check(self, run: Run, function: Callable[..., Any]) -> str:
        """Each element must be within what rounding the hidden rows, each expert's result and the sum can explain."""
        x, w_in, w_out, experts, weights = self.inputs.arrays
        exact, spread = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))
        for expert in range(len(w_in)):
            tokens, picks = (experts == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens].double() @ w_in[expert].double()).chunk(2, -1)
            hidden, second = torch.nn.functional.silu(gate) * up, w_out[expert].double()
            shares, results = weights[tokens, picks, None].double(), hidden @ second
            exact[tokens] += shares * results
            spread[tokens] += shares * (results.abs() + 4 * (hidden**2 @ second**2).sqrt())
        wrong = ~((run(function) - exact).abs() <= torch.finfo(x.dtype).eps / 2 * (exact.abs() + spread))
        return f"{wrong.nonzero()[0].tolist()} is wrong" if wrong.any() else ""

    def _from_parts(self) -> Any:
        x, w_in, w_out, experts, weights = self.inputs.arrays
        sorted_experts, order = experts.flatten().sort()
        ends = torch.searchsorted(sorted_experts, torch.arange(len(w_in), device="cuda"), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // experts.shape[1]], w_in, offs=ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w_out, offs=ends)
        unsorted = torch.empty_like(results).index_copy_(0, order, results).view(*experts.shape, -1)
        return torch.bmm(weights[:, None], unsorted)[:, 0]
