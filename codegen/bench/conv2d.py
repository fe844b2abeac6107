"""One convolution workload: its inputs, its peer, a check against float64, and then the timing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.conv2d_arguments import Axis

from .. import reference
from ..errors import CheckError, UsageError
from . import timing
from .report import Result
from .workloads import ConvWorkload

EPILOGUE = "relu(acc + bias[n])"


class Inputs:
    def __init__(self, library: Library, workload: ConvWorkload) -> None:
        self.workload = w = workload
        if w.channels % w.groups or w.filters % w.groups:
            raise UsageError(f"{w.label}: the groups must divide the channels and the filters.")
        random = functools.partial(torch.randn, dtype=getattr(torch, DTYPES[w.dtype].array_name), device="cuda")
        self.axes = [Axis(size, w.size, w.stride, 1, w.size // 2, w.size // 2) for size in (w.height, w.width)]
        self.x = random(w.batch, w.height, w.width, w.channels)
        self.w = random(w.filters, w.size, w.size, w.channels // w.groups)
        self.w.mul_(self.w[0].numel() ** -0.5)
        self.bias = random(w.filters)
        self.out = random(w.batch, self.axes[0].out, self.axes[1].out, w.filters)
        self.packed = library.pack_filter(self.w, layout="ohwi")

    @property
    def read_bytes(self) -> int:
        return int(self.x.nbytes + self.w.nbytes)

    def ours(self, convolve: Callable[..., Any]) -> Any:
        w = self.workload
        geometry = {"stride": w.stride, "padding": w.size // 2, "groups": w.groups}
        return convolve(self.x, self.packed, **geometry, epilogue=EPILOGUE, bias=self.bias, out=self.out)

    def peer(self) -> Any:
        w, arrays = self.workload, (x.permute(0, 3, 1, 2) for x in (self.x, self.w))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return torch.cudnn_convolution_relu(*arrays, self.bias, [w.stride] * 2, [w.size // 2] * 2, [1, 1], w.groups)

    def check(self, library: Library) -> None:
        self.out.fill_(math.nan)
        self.ours(library.conv2d)
        w, formula, operands = self.workload, epilogue.parse(EPILOGUE), {"bias": self.bias.double()}
        step = max(1, (1 << 26) // (self.out[0, ..., 0].numel() * max(w.filters, w.channels * w.size**2)))
        for start in range(0, w.batch, step):
            x, got = (array[start : start + step].double() for array in (self.x, self.out))
            expected = reference.conv2d(
                x, self.w.double(), self.axes, w.groups, formula, operands, w.dtype, Format(w.dtype, w.dtype)
            )
            if (worst := reference.worst(got, expected, w.dtype)).ratio > 1:
                where = [start + worst.at[0], *worst.at[1:]]
                raise CheckError(f"{w.label}: {where} is {worst.got}, not {worst.expected}. It was not timed.")


def kernels(library: Library, workload: ConvWorkload) -> list[str | None]:
    return [Inputs(library, workload).ours(functools.partial(library.plan, "conv2d")).kernel]


def measure(library: Library, workload: ConvWorkload) -> Result:
    sets = timing.rotation(lambda: Inputs(library, workload))
    first = sets[0]
    first.check(library)
    report = first.ours(functools.partial(library.plan, "conv2d"))
    calls: list[timing.Call] = [lambda index: sets[index].peer(), lambda index: sets[index].ours(library.conv2d)]
    peer, ours = timing.microseconds(calls, len(sets), report.estimated_us)
    rates = 2 * first.out.numel() * first.w[0].numel() / ours / 1e6, (first.read_bytes + first.out.nbytes) / ours / 1e3
    kernel = f"{report.kernel}, {report.schedule}" + "".join(f", repacks {name}" for name in report.repacks)
    return Result(workload.suite, workload.label, kernel, ours, "cudnn", peer, *rates)
