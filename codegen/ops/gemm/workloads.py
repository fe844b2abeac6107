"""The kinds of GEMM that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peers."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library

from ...bench.workloads import Benchmarks, ShapeOptions, Workload
from .calls import shape_text


@dataclass(frozen=True)
class GemmWorkload(Workload):
    KIND: ClassVar[str] = "gemm"

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bf16"
    layout: tuple[str, str] = ("row", "col")
    epilogue: str | None = None
    precision: str | None = None
    peer: str = "cublas"
    against_data_parallel: bool = False
    against_padding: bool = False

    @property
    def label(self) -> str:
        layout = "/".join(self.layout) if self.layout != ("row", "col") else ""
        return " ".join(filter(None, [shape_text(vars(self)), self.dtype, layout, self.precision, self.epilogue]))

    def contest(self, library: Library) -> Any:
        return _bench().GemmContest(self)


@dataclass(frozen=True)
class QuantizedWorkload(GemmWorkload):
    """The peer multiplies by the dequantized weight."""

    KIND: ClassVar = "quantized"

    bits: int = 4
    group_size: int = 128
    floats: str = ""  # mxfp4 or nvfp4, in place of integers
    narrow: bool = False  # our activations are e4m3, with a scale for each row

    @property
    def label(self) -> str:
        return f"{super().label} by {self.floats or f'int{self.bits}'}" + " under e4m3" * self.narrow

    def contest(self, library: Library) -> Any:
        return _bench().QuantizedContest(self)


@dataclass(frozen=True)
class ScaledWorkload(GemmWorkload):
    """Blocks of 1x128 by 128x128."""

    KIND: ClassVar = "scaled"

    @property
    def label(self) -> str:
        return f"{super().label} in blocks"

    def contest(self, library: Library) -> Any:
        return _bench().ScaledContest(self)


@dataclass(frozen=True)
class AdapterWorkload(QuantizedWorkload):
    """With a second, short product. The peer is our own first one alone."""

    KIND: ClassVar = "adapter"

    bits: int = 0
    rank: int = 16

    @property
    def label(self) -> str:
        return (
            f"{shape_text(vars(self))} {self.dtype}"
            + f" by int{self.bits}" * bool(self.bits)
            + f" plus rank {self.rank}"
        )

    def contest(self, library: Library) -> Any:
        return _bench().AdapterContest(library, self)


@dataclass(frozen=True)
class ProgramWorkload(GemmWorkload):
    """One of `bench/programs.py`."""

    KIND: ClassVar = "program"

    program: str = ""

    @property
    def label(self) -> str:
        return f"{super().label} {self.program}"

    def contest(self, library: Library) -> Any:
        return _bench().GemmProgramContest(library, self)


def _of_shape(sizes: dict[str, Any], options: ShapeOptions) -> Workload:
    keys: dict[str, Any] = sizes | {"dtype": options.dtype, "layout": options.layout, "epilogue": options.epilogue}
    return (
        QuantizedWorkload("gemm shapes", bits=options.bits, **keys)
        if options.bits
        else GemmWorkload("gemm shapes", **keys)
    )


_bench = functools.partial(importlib.import_module, ".bench", __package__)  # it imports torch
BENCHMARKS = Benchmarks(
    Path(__file__).with_name("suites.yaml"),
    (GemmWorkload, QuantizedWorkload, ScaledWorkload, AdapterWorkload, ProgramWorkload),
    "dense",
    _of_shape,
    lambda: _bench().growing(),
)
