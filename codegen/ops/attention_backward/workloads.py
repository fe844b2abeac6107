"""The backward passes that `codegen bench` times."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks
from ..attention.workloads import AttentionWorkload


@dataclass(frozen=True)
class BackwardWorkload(AttentionWorkload):
    KIND: ClassVar = "attention_backward"

    @property
    def label(self) -> str:
        return f"{super().label} backward"

    @property
    def flops(self) -> int:
        """Of five products, as is usual, though we compute two of them twice."""
        return 5 * super().flops // 2

    def contest(self, library: Library) -> Any:
        return importlib.import_module(".bench", __package__).BackwardContest(library, self)


BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (BackwardWorkload,), "backward")
