"""The mixtures of experts that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peers."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks, Workload
from ..grouped_gemm.workloads import GroupedWorkload


@dataclass(frozen=True)
class RoutedWorkload(GroupedWorkload):
    """The tokens come in any order, and the weights are `[E, K, N]`."""

    KIND: ClassVar = "routed"

    @property
    def label(self) -> str:
        return f"{super().label} unsorted"

    def contest(self, library: Library) -> Any:
        return _bench().RoutedContest(self)


@dataclass(frozen=True)
class LayerWorkload(Workload):
    KIND: ClassVar = "layer"

    tokens: int
    experts: int
    top_k: int
    width: int
    hidden: int
    dtype: str = "bf16"

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, top {self.top_k} of {self.experts}, {self.width} to {self.hidden} {self.dtype}"

    def contest(self, library: Library) -> Any:
        return _bench().LayerContest(self)


_bench = functools.partial(importlib.import_module, ".bench", __package__)  # it imports torch
BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (RoutedWorkload, LayerWorkload), "moe-fp32")
