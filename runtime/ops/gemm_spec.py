"""A kernel on the GEMM skeleton, as the manifest describes it, and which calls it serves."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from .. import epilogue, manifest
from ..dtypes import DTYPES, dtype_name
from ..epilogue import Epilogue
from ..errors import ArgumentError, ArgumentTypeError
from ..manifest import Kernel
from ..plan import Planner
from ..schedule import Choice, Tiling, choice_of
from ..views import View
from .operands import Operands


@dataclass(frozen=True)
class Types:
    """What a kernel and a call must agree on."""

    dtype: dict[str, str]
    epilogue: str
    operands: dict[str, str]

    @staticmethod
    def of(
        planner: Planner, dtype: str, out_dtype: object, formula: Epilogue, operands: Operands, named: Sequence["Types"]
    ) -> "Types":
        """Those of a call. `named` are the kernels that it names, which may supply the output's type."""
        offered = [spec.dtype["out"] for spec in named if spec.dtype["a"] == dtype]
        out = planner.out.dtype if planner.out else offered[0] if offered and dtype not in offered else dtype
        if out_dtype is not None:
            if (out := dtype_name(out_dtype)) not in DTYPES:
                raise ArgumentTypeError(f"out_dtype is {out_dtype}, and must be one of {', '.join(DTYPES)}.")
            if planner.out and planner.out.dtype != out:
                raise ArgumentTypeError(f"out is {planner.out.dtype}, and out_dtype is {out}.")
        arrays = {key: view.dtype for key, view in operands.items() if isinstance(view, View)}
        return Types({"a": dtype, "b": dtype, "out": out}, formula.text, arrays)

    def checked(self, kernel: Kernel) -> Self:
        if (
            self.dtype.keys() != {"a", "b", "out"}
            or not {*self.dtype.values(), *self.operands.values()} <= DTYPES.keys()
        ):
            raise manifest.damaged(kernel)
        return self

    def keys(self) -> dict[str, object]:
        """For a config."""
        return {"dtype": self.dtype, "epilogue": self.epilogue * (self.epilogue != "acc"), "operands": self.operands}

    def served_by(self, spec: "Types") -> bool:
        return (spec.dtype, spec.epilogue, spec.operands) == (self.dtype, self.epilogue, self.operands)

    def refusal(self, name: str, named: Sequence["Types"]) -> Exception:
        """Why none of the kernels of this name serves the call."""
        spec = next((spec for spec in named if spec.dtype["a"] == self.dtype["a"]), named[0])
        if spec.epilogue != self.epilogue:
            return ArgumentError(f"kernel '{name}' has the epilogue '{spec.epilogue}', not '{self.epilogue}'.")
        pairs = [(spec.dtype, self.dtype), (spec.operands, self.operands)]
        key, takes, got = next((key, x[key], y[key]) for x, y in pairs for key in y if x[key] != y[key])
        return ArgumentTypeError(f"kernel '{name}' takes {key} as {takes}, not {got}.")


@dataclass(frozen=True)
class Spec(Types):
    """A GEMM kernel in the manifest. The keys and values are those of the config, with nothing left to derive."""

    layout: dict[str, Literal["row", "col"]]
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    pingpong: bool
    schedule: str
    splits: int | None
    raster: str
    shapes: tuple[dict[str, int], ...]

    def choice(self, asked: Choice | None) -> Choice:
        """A call overrides the config, except that a data-parallel kernel has no code for anything else."""
        return asked if asked and self.schedule != "data_parallel" else (self.schedule, self.splits)

    @functools.cached_property
    def tiling(self) -> Tiling:
        gated = epilogue.parse(self.epilogue).gated
        return Tiling(self.tile, self.warps, self.cluster, self.stages, self.pingpong, gated, self.raster)


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'").checked(kernel)
    if spec.layout.keys() != {"a", "b"} or min(*spec.tile, *spec.warps, *spec.cluster, spec.stages) < 1:
        raise manifest.damaged(kernel)
    return spec


def with_schedule(kernels: list[Kernel], schedule: object, splits: object) -> tuple[list[Kernel], Choice | None]:
    """Those of the kernels that can follow a call's schedule, and that schedule."""
    choice = None if schedule is None and splits is None else choice_of(schedule, splits)
    if kernels and choice and choice[0] in ("split_k", "stream_k"):
        kernels = [kernel for kernel in kernels if spec_of(kernel).schedule != "data_parallel"]
        if not kernels:
            raise ArgumentError(f"schedule is {choice[0]}, and the kernels for this call are data_parallel only.")
    return kernels, choice
