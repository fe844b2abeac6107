"""The convolutions that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peer."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks, ShapeOptions, Workload


@dataclass(frozen=True)
class ConvWorkload(Workload):
    """With a bias and a ReLU, and padded by half the filter."""

    KIND: ClassVar = "conv2d"

    batch: int
    height: int
    width: int
    channels: int
    filters: int
    size: int
    stride: int
    dtype: str = "fp16"
    groups: int = 1

    @property
    def label(self) -> str:
        image = f"{self.batch}x{self.height}x{self.width}x{self.channels}"
        words = [image, f"to {self.filters}", f"{self.size}x{self.size}", f"stride {self.stride}" * (self.stride > 1)]
        return " ".join(filter(None, [*words, f"{self.groups} groups" * (self.groups > 1), self.dtype]))

    def contest(self, library: Library) -> Any:
        return _bench().ConvContest(library, self)


@dataclass(frozen=True)
class ProgramWorkload(ConvWorkload):
    """With one of `bench/programs.py` in place of the bias and the ReLU."""

    KIND: ClassVar = "program"

    program: str = ""

    @property
    def label(self) -> str:
        return f"{super().label} {self.program}"

    def contest(self, library: Library) -> Any:
        return _bench().ConvProgramContest(library, self)


def _of_shape(sizes: dict[str, Any], options: ShapeOptions) -> Workload:
    return ConvWorkload("conv2d shapes", dtype=options.dtype, **sizes)


_bench = functools.partial(importlib.import_module, ".bench", __package__)  # it imports torch
BENCHMARKS = Benchmarks(
    Path(__file__).with_name("suites.yaml"),
    (ConvWorkload, ProgramWorkload),
    "conv",
    _of_shape,
    lambda: _bench().growing(),
)
