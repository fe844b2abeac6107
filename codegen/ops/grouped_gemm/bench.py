"""A grouped product's peers in `codegen bench`. Importing this imports torch."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.library import Library

from ...bench.contest import Contest, Peers
from ...bench.workloads import Growing
from ...product.calls import IN_BLOCKS, plain_spec, with_weight
from ..grouped_weight_grad import calls as weight_gradient
from .calls import call, peer
from .workloads import GroupedWorkload


def even(random: numpy.random.Generator, tokens: int, experts: int) -> Any:
    return numpy.arange(tokens) * experts // tokens


def zipf(random: numpy.random.Generator, tokens: int, experts: int) -> Any:
    odds = 1 / numpy.arange(1, experts + 1)
    return random.choice(experts, tokens, p=odds / odds.sum())


class GroupedContest(Contest):
    def __init__(self, workload: GroupedWorkload) -> None:
        w, spec = workload, plain_spec(workload.dtype, layout={"b": "col"})
        spec = with_weight(spec, w.floats) if w.floats else spec | IN_BLOCKS if w.blocks else spec
        self._workload = w
        super().__init__("grouped_gemm", call(spec, vars(w), zipf if w.skewed else even), 2 * w.tokens * w.k * w.n)

    def peers(self) -> Peers:
        grouped_mm = peer(self.inputs)
        return {"grouped_mm": grouped_mm} if grouped_mm else {"read_weights": self.inputs.arrays[1].sum}

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        w = self._workload
        return {"deep_gemm": self._deep_gemm} if w.blocks or (w.dtype, w.floats) == ("bf16", "") else {}

    def _deep_gemm(self) -> Callable[[], Any]:
        """It needs each group to start on a whole tile. Padding the rows for it is not part of its time."""
        deep_gemm, (x, w, ends) = importlib.import_module("deep_gemm"), self.inputs.arrays
        x, scales = (x.values, x.scales) if self._workload.blocks else (x, None)
        counts = ends.diff(prepend=ends.new_zeros(1)).long()
        padded: Any = round_up(counts, deep_gemm.get_mk_alignment_for_contiguous_layout())
        groups, total = torch.arange(len(ends), device="cuda").repeat_interleave(counts), int(padded.sum())
        places = torch.arange(len(x), device="cuda") + (torch.cumsum(padded - counts, 0) - (padded - counts))[groups]
        layout, out = ends.new_full((total,), -1), self.inputs.outputs[0].new_zeros(total, w.shape[2])
        layout[places] = groups.int()

        def spaced(array: Any) -> Any:
            rows = array.new_zeros(total, array.shape[1])
            rows.view(torch.uint8)[places] = array.view(torch.uint8)
            return rows

        if scales is None:
            multiply, a, b = deep_gemm.m_grouped_bf16_gemm_nt_contiguous, spaced(x), w.mT
        else:
            multiply, b = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (w.values.mT, w.scales.mT)
            a = spaced(x), deep_gemm.get_mn_major_tma_aligned_tensor(spaced(scales))
        return lambda: (multiply(a, b, out, layout), out)[1]


class WeightGradientContest(Contest):
    def __init__(self, workload: GroupedWorkload) -> None:
        w = workload
        planned = weight_gradient.call(plain_spec(w.dtype), vars(w), zipf if w.skewed else even)
        super().__init__("grouped_weight_grad", planned, 2 * w.tokens * w.k * w.n)

    def peers(self) -> Peers:
        return {"grouped_mm": run} if (run := weight_gradient.peer(self.inputs)) else {}


def growing() -> Iterator[Growing]:
    shapes = (4096, 1024), (8, 1024, 1024), (4096, 1024)
    x, w, out = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)

    def multiply(library: Library, tokens: int) -> Callable[[], Any]:
        ends = torch.arange(1, 9, dtype=torch.int32, device="cuda") * tokens // 8
        return functools.partial(library.grouped_gemm, x[:tokens], w.mT, ends, out=out[:tokens])

    yield Growing("count of tokens for 8 experts", range(1, 4097), multiply)
