"""The filters' gradients that `codegen bench` times."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks
from ..conv2d.workloads import ConvWorkload


@dataclass(frozen=True)
class FilterGradientWorkload(ConvWorkload):
    KIND: ClassVar = "conv2d_filter_grad"

    @property
    def label(self) -> str:
        return f"{super().label} filter gradient"

    def contest(self, library: Library) -> Any:
        return importlib.import_module("..conv2d.bench", __package__).FilterGradientContest(self)


BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (FilterGradientWorkload,), "backward")
