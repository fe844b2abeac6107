"""The convolutions that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peer."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks, ShapeOptions, Workload
from ...targets.product import times
from .calls import Extents, each, image_in


@dataclass(frozen=True)
class ConvWorkload(Workload):
    """With a bias and a ReLU."""

    KIND: ClassVar[str] = "conv2d"

    batch: int
    height: int
    width: int
    channels: int
    filters: int
    size: Extents  # of the filter
    stride: int
    groups: int = 1
    padding: Extents | None = None  # by default, half the filter
    dtype: str = "fp16"

    @property
    def label(self) -> str:
        sizes = image_in(vars(self))
        image, size = times((self.batch, *sizes, self.channels)), times(each(self.size, len(sizes)))
        words = [image, f"to {self.filters}", size, f"stride {self.stride}" * (self.stride > 1)]
        return " ".join(filter(None, [*words, f"{self.groups} groups" * (self.groups > 1), self.dtype]))

    def contest(self, library: Library) -> Any:
        return _bench().ConvContest(library, self)


@dataclass(frozen=True)
class PlainWorkload(ConvWorkload):
    """With no epilogue, so that the peer may use any kernel that it has."""

    KIND: ClassVar = "plain"

    def contest(self, library: Library) -> Any:
        return _bench().PlainContest(library, self)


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
    (ConvWorkload, PlainWorkload, ProgramWorkload),
    "conv",
    _of_shape,
    lambda: _bench().growing(),
)
