"""A kernel on the GEMM skeleton, as the manifest describes it, and which calls it serves."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from .. import epilogue
from ..core import manifest
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import Kernel
from ..dtypes import DTYPES, dtype_name
from ..epilogue import Epilogue
from ..formats import Format
from ..planning.plan import Planner
from ..planning.views import View
from ..schedule import Choice, Tiling, choice_of
from .operands import Operands
from .weights import Quantized


@dataclass(frozen=True)
class Types:
    """What a kernel and a call must agree on."""

    dtype: dict[str, str]
    precision: str
    group_size: int | None
    epilogue: str
    operands: dict[str, str]

    @staticmethod
    def of(
        planner: Planner,
        factors: tuple[View, View],
        precision: object,
        out_dtype: object,
        formula: Epilogue,
        operands: Operands,
        named: Sequence["Types"],
        quantized: Quantized | None = None,
    ) -> "Types":
        """Those of a call. `named` are the kernels that it names, which may give the precision and out_dtype."""
        for view in (*factors, *operands.values(), *planner.outputs):
            if isinstance(view, View) and view.dtype not in DTYPES:
                raise ArgumentTypeError(f"{view.name} has dtype {view.dtype}, and must be one of {', '.join(DTYPES)}.")
        a, b = factors
        named = [spec for spec in named if spec.dtype["a"] == a.dtype]
        if precision is None and named and all(spec.precision != "full" for spec in named):
            precision = named[0].precision
        b_dtype, group = (quantized.dtype_beside(a), quantized.group) if quantized else (b.dtype, None)
        form = Format.checked(a.dtype, b_dtype, precision, (a.name, b.name), group)
        offered, out = [spec.dtype["out"] for spec in named], form.default_out
        out = planner.out.dtype if planner.out else offered[0] if offered and out not in offered else out
        if out_dtype is not None:
            if (out := dtype_name(out_dtype)) not in DTYPES:
                raise ArgumentTypeError(f"out_dtype is {out_dtype}, and must be one of {', '.join(DTYPES)}.")
            if planner.out and planner.out.dtype != out:
                raise ArgumentTypeError(f"out is {planner.out.dtype}, and out_dtype is {out}.")
        arrays = {key: view.dtype for key, view in operands.items() if isinstance(view, View)}
        return Types({"a": form.a, "b": form.b, "out": out}, form.precision, form.group, formula.text, arrays)

    @property
    def format(self) -> Format:
        return Format(self.dtype["a"], self.dtype["b"], self.precision, self.group_size)

    @property
    def out_bytes(self) -> int:
        return DTYPES[self.dtype["out"]].size

    def fields(self) -> dict[str, Any]:
        """For a request."""
        return {key: getattr(self, key) for key in Types.__annotations__}

    def checked(self, kernel: Kernel) -> Self:
        if (
            self.dtype.keys() != {"a", "b", "out"}
            or not {*self.dtype.values(), *self.operands.values()} <= {*DTYPES, "int4"}
            or (self.group_size is not None and self.dtype["b"] not in ("int4", "int8"))
        ):
            raise manifest.damaged(kernel)
        return self

    def keys(self) -> dict[str, object]:
        """For a config."""
        return {key: value for key, value in self.fields().items() if value not in ("full", "acc")}

    def served_by(self, spec: "Types") -> bool:
        return spec.fields() == self.fields()

    def refusal(self, name: str, named: Sequence["Types"]) -> Exception:
        """Why none of the kernels of this name serves the call."""
        spec = next((spec for spec in named if spec.dtype["a"] == self.dtype["a"]), named[0])
        if spec.epilogue != self.epilogue:
            return ArgumentError(f"kernel '{name}' has the epilogue '{spec.epilogue}', not '{self.epilogue}'.")
        if spec.dtype == self.dtype and spec.precision != self.precision:
            return ArgumentError(f"kernel '{name}' has the precision '{spec.precision}', not '{self.precision}'.")
        if spec.dtype == self.dtype and spec.group_size != self.group_size:
            return ArgumentError(
                f"kernel '{name}' has the group_size {spec.group_size}, and this weight needs {self.group_size}."
            )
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
    resident: int | None  # from its launch

    def choice(self, asked: Choice | None) -> Choice:
        """A call overrides the config, except that a data-parallel kernel has no code for anything else."""
        return asked if asked and self.schedule != "data_parallel" else (self.schedule, self.splits)

    @functools.cached_property
    def tiling(self) -> Tiling:
        gated = epilogue.parse(self.epilogue, epilogue.ANY).gated
        return Tiling(
            self.tile,
            self.warps,
            self.cluster,
            self.stages,
            self.pingpong,
            gated,
            self.raster,
            self.format,
            self.resident,
        )


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    keys = kernel.spec | {"resident": kernel.launch.resident}
    spec = manifest.decode(Spec, keys, f"the manifest's kernel '{kernel.name}'").checked(kernel)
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
