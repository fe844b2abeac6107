"""One GEMM workload: its inputs, its peer, a check against float64, and then the timing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.planning.plan import Report

from .. import reference
from ..errors import CheckError
from ..ops.calls import gemm_extents
from . import timing
from .report import Result
from .workloads import GemmWorkload

_CHECK_ELEMENTS = 1 << 25  # of the float64 reference, at a time


def _cublas(a: Any, b: Any, out: Any, **_: Any) -> Any:
    product = torch.bmm if a.dim() == 3 else torch.mm
    return product(a, b, out=out) if out.shape[-1] == b.shape[-1] else product(a, b)


@functools.cache
def _one() -> Any:
    return torch.ones((), device="cuda")


def _scaled_mm(a: Any, b: Any, out: Any, fast: bool = False) -> Any:
    return torch._scaled_mm(a, b, _one(), _one(), out_dtype=out.dtype, use_fast_accum=fast, out=out)


def _eager_swiglu(a: Any, b: Any, out: Any) -> Any:
    gate, up = torch.mm(a, b).chunk(2, dim=-1)
    return torch.mul(torch.nn.functional.silu(gate), up, out=out)


# cuBLAS computes the product alone, whatever our epilogue is.
PEERS: dict[str, Callable[..., Any]] = {
    "cublas": _cublas,
    "cublaslt_gelu": lambda a, b, out, bias: torch._addmm_activation(bias, a, b, use_gelu=True, out=out),
    "scaled_mm": _scaled_mm,
    "int_mm": lambda a, b, out: torch._int_mm(a, b, out=out),
    "eager_swiglu": _eager_swiglu,
    "eager_residual": lambda a, b, out, bias, residual: torch.addmm(bias, a, b, out=out).add_(residual),
}


class Inputs:
    def __init__(self, workload: GemmWorkload) -> None:
        self.workload = w = workload
        self.formula = epilogue.parse(w.epilogue)
        batch, n = (w.batch,) * (w.batch > 1), w.n // (1 + self.formula.gated)
        self.format = form = Format.checked(w.dtype, w.dtype, w.precision)
        dtype, out_dtype = (getattr(torch, DTYPES[name].array_name) for name in (w.dtype, form.default_out))

        def random(shape: tuple[int, ...], order: str = "row", scale: float = 1.0) -> Any:
            if order == "col":
                return random((*shape[:-2], shape[-1], shape[-2]), scale=scale).mT
            if form.integer:
                return torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
            return torch.randn(shape, device="cuda").mul_(scale).to(dtype)

        self.a = random((*batch, w.m, w.k), w.layout[0])
        self.b = random((*batch, w.k, w.n), w.layout[1], 1.0 if form.size == 1 else w.k**-0.5)
        self.out = torch.empty((*batch, w.m, n), dtype=out_dtype, device="cuda")
        self.options: dict[str, Any] = {"epilogue": w.epilogue, "precision": w.precision, "out": self.out}
        self.operands: dict[str, Any] = {
            name: 0.5 if kind == "scalar" else random(gemm_extents(batch, w.m, n).get(kind, (1,)))
            for name, kind in self.formula.operands
        }

    @property
    def read_bytes(self) -> int:
        return sum(x.nbytes for x in (self.a, self.b, *self.operands.values()) if isinstance(x, torch.Tensor))

    def ours(self, library: Library, **options: Any) -> Any:
        return library.gemm(self.a, self.b, **self.options, **self.operands, **options)

    def plan(self, library: Library, **options: Any) -> Report:
        return library.plan("gemm", self.a, self.b, **self.options, **self.operands, **options)

    def peer(self) -> Any:
        precision, before = self.workload.precision, torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        try:
            fast = {"fast": True} if precision == "fast" else {}
            return PEERS[self.workload.peer](self.a, self.b, self.out, **self.operands, **fast)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    def check(self, library: Library, **options: Any) -> None:
        self.out.fill_(-77 if self.format.integer else math.nan)
        self.ours(library, **options)
        w, b, dtype = self.workload, self.b.double(), self.format.default_out
        step = max(1, _CHECK_ELEMENTS // (w.n * w.batch))
        for start in range(0, w.m, step):
            rows = slice(start, start + step)
            operands = dict(self.operands)
            for name, kind in self.formula.operands:
                if kind != "scalar":
                    x = operands[name]
                    operands[name] = (
                        x[rows] if kind == "row" else x[..., rows, :] if kind == "element" else x
                    ).double()
            expected = reference.gemm(self.a[..., rows, :].double(), b, self.formula, operands, dtype, self.format)
            worst = reference.worst(self.out[..., rows, :].double(), expected, dtype)
            if worst.ratio > 1:
                where = f"row {start + worst.at[-2]}, column {worst.at[-1]}"
                raise CheckError(f"{w.label}: {where} is {worst.got}, not {worst.expected}. It was not timed.")


def _variants(workload: GemmWorkload) -> list[dict[str, str]]:
    """The options of each of our calls that is timed."""
    return [{}, {"schedule": "data_parallel"}][: 1 + workload.against_data_parallel]


def kernels(library: Library, workload: GemmWorkload) -> list[str | None]:
    return [Inputs(workload).plan(library, **options).kernel for options in _variants(workload)]


def measure(library: Library, workload: GemmWorkload) -> Result:
    sets = timing.rotation(lambda: Inputs(workload))
    calls: list[timing.Call] = [lambda index: sets[index].peer()]
    for options in _variants(workload):
        sets[0].check(library, **options)
        calls.append(lambda index, options=options: sets[index].ours(library, **options))  # type: ignore[misc]
    report = sets[0].plan(library)
    peer, ours, *plain = timing.microseconds(calls, len(sets), report.estimated_us)
    moved = sets[0].read_bytes + sets[0].out.nbytes
    kernel = f"{report.kernel}, {report.schedule}" + "".join(f", repacks {name}" for name in report.repacks)
    tflops, gbps = workload.flops / ours / 1e6, moved / ours / 1e3
    others = dict(zip(["data_parallel"], plain, strict=False))
    return Result(workload.suite, workload.label, kernel, ours, workload.peer, peer, tflops, gbps, others)
