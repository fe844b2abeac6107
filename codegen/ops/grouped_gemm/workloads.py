"""The grouped products that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peers."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks, ShapeOptions, Workload


@dataclass(frozen=True)
class GroupedWorkload(Workload):
    KIND: ClassVar[str] = "grouped"

    tokens: int
    experts: int
    k: int
    n: int
    dtype: str = "bf16"
    skewed: bool = False
    blocks: bool = False  # with scales for 1x128 and 128x128
    floats: str = ""  # mxfp4 or nvfp4, if the weights are

    @property
    def label(self) -> str:
        words = f"{self.tokens} tokens, {self.experts} experts, {self.k} to {self.n} {self.dtype}"
        return words + " skewed" * self.skewed + " in blocks" * self.blocks + f" by {self.floats}" * bool(self.floats)

    def contest(self, library: Library) -> Any:
        return _bench().GroupedContest(self)


def _of_shape(sizes: dict[str, Any], options: ShapeOptions) -> Workload:
    return GroupedWorkload("grouped_gemm shapes", dtype=options.dtype, **sizes)


_bench = functools.partial(importlib.import_module, ".bench", __package__)  # it imports torch
BENCHMARKS = Benchmarks(
    Path(__file__).with_name("suites.yaml"), (GroupedWorkload,), "grouped", _of_shape, lambda: _bench().growing()
)
