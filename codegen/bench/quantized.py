"""One product with a quantized weight, beside cuBLAS on the same weight in 16 bits, and beside torch's int4 kernel."""

import functools
from typing import Any

import torch

from cutlass_codegen.runtime import Library, QuantizedWeight
from cutlass_codegen.runtime.planning.plan import Report

from . import gemm, timing
from .report import Result
from .workloads import QuantizedWorkload

_INT4PACK_ROWS = 256  # beyond which torch's kernel takes too long to be worth timing


def random_weight(shape: tuple[int, ...], bits: int, group_size: int, dtype: str, scale: float) -> QuantizedWeight:
    """Its elements spread about as far as `scale`."""
    levels, factors = 2**bits, (*shape[:-2], -(-shape[-2] // group_size), shape[-1])
    codes = torch.randint(levels, shape, dtype=torch.int32, device="cuda")
    scales = (3 + torch.rand(factors, device="cuda")) / levels * scale
    offsets = scales * (1 - levels) / 2
    return QuantizedWeight.from_codes(codes, scales, offsets=offsets, bits=bits, group_size=group_size, dtype=dtype)


class Inputs(gemm.Inputs):
    def __init__(self, workload: QuantizedWorkload) -> None:
        super().__init__(workload)
        self.weight = random_weight(self.b.shape, workload.bits, workload.group_size, workload.dtype, workload.k**-0.5)
        self.b.copy_(self.weight.dequantize())

    @property
    def read_bytes(self) -> int:
        return super().read_bytes - int(self.b.nbytes) + self.weight.nbytes

    def ours(self, library: Library, **options: Any) -> Any:
        return library.gemm(self.a, self.weight, **self.options, **self.operands, **options)

    def plan(self, library: Library, **options: Any) -> Report:
        return library.plan("gemm", self.a, self.weight, **self.options, **self.operands, **options)

    def int4pack(self) -> "functools.partial[Any]":
        """It takes two codes to a byte, the first on top, and computes (code - 8) * scale + offset."""
        codes, scales = self.weight.codes().T, self.weight.scales
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().contiguous(), 8)
        factors = torch.stack([scales, self.weight.offsets + 8 * scales], -1)
        return functools.partial(torch._weight_int4pack_mm, self.a, packed, self.weight.group_size, factors)


def kernels(library: Library, workload: QuantizedWorkload) -> list[str | None]:
    return [Inputs(workload).plan(library).kernel]


def measure(library: Library, workload: QuantizedWorkload) -> Result:
    sets, w = timing.rotation(lambda: Inputs(workload)), workload
    sets[0].check(library)
    calls: list[timing.Call] = [lambda index: sets[index].peer(), lambda index: sets[index].ours(library)]
    whole = w.k % 128 == 0 and w.n % 8 == 0
    if (w.bits, w.dtype, w.batch, w.layout[0]) == (4, "bf16", 1, "row") and whole and w.m <= _INT4PACK_ROWS:
        packed = [inputs.int4pack() for inputs in sets]
        calls.append(lambda index: packed[index]())
    report = sets[0].plan(library)
    peer, ours, *others = timing.microseconds(calls, len(sets), report.estimated_us)
    rates = w.flops / ours / 1e6, (sets[0].read_bytes + sets[0].out.nbytes) / ours / 1e3
    kernel = f"{report.kernel}, {report.schedule}"
    return Result(w.suite, w.label, kernel, ours, w.peer, peer, *rates, dict(zip(["int4pack"], others, strict=False)))
