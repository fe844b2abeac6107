"""The images' gradients that `codegen bench` times."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks
from ..conv2d.workloads import ConvWorkload


@dataclass(frozen=True)
class ImageGradientWorkload(ConvWorkload):
    KIND: ClassVar = "conv_transpose2d"

    @property
    def label(self) -> str:
        return f"{super().label} image gradient"

    def contest(self, library: Library) -> Any:
        return importlib.import_module("..conv2d.bench", __package__).ImageGradientContest(self)


BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (ImageGradientWorkload,), "backward")
