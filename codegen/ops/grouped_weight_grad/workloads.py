"""The weights' gradients that `codegen bench` times."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks
from ..grouped_gemm.workloads import GroupedWorkload


@dataclass(frozen=True)
class WeightGradientWorkload(GroupedWorkload):
    KIND: ClassVar = "grouped_weight_grad"

    @property
    def label(self) -> str:
        return f"{super().label} weight gradient"

    def contest(self, library: Library) -> Any:
        return importlib.import_module("..grouped_gemm.bench", __package__).WeightGradientContest(self)


BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (WeightGradientWorkload,), "backward")
