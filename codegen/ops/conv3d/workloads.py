"""The convolutions of volumes that `codegen bench` times."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...bench.workloads import Benchmarks
from ..conv2d.workloads import PlainWorkload


@dataclass(frozen=True)
class VolumeWorkload(PlainWorkload):
    KIND: ClassVar = "conv3d"

    depth: int = 1


BENCHMARKS = Benchmarks(Path(__file__).with_name("suites.yaml"), (VolumeWorkload,), "backward")
