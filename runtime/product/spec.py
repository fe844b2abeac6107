"""A kernel on the GEMM skeleton as the manifest describes it, and the types that it and a call must agree on."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .. import epilogue
from ..core import manifest
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import Kernel
from ..dtypes import DTYPES
from ..formats import Format
from .schedule import Choice, Tiling


class Types(NamedTuple):
    format: Format
    out: str
    epilogue: str
    operands: tuple[tuple[str, str], ...]  # the name and dtype of each of the epilogue's arrays, sorted

    @property
    def out_bytes(self) -> int:
        return DTYPES[self.out].size

    @property
    def sums(self) -> int:
        """How many columns of B make one of the output: 2 for `gate` and `up`."""
        return 1 + epilogue.parse(self.epilogue, epilogue.ANY).gated

    def keys(self) -> dict[str, Any]:
        """As a config has them."""
        return {
            "dtype": {"a": self.format.a.dtype, "b": self.format.b.dtype, "out": self.out},
            "precision": self.format.precision,
            "group_size": self.format.b.block,
            "epilogue": self.epilogue,
            "operands": dict(self.operands),
        }


@dataclass(frozen=True)
class _TypeKeys:
    dtype: dict[str, str]
    precision: str
    group_size: int | None
    epilogue: str
    operands: dict[str, str]


@dataclass(frozen=True)
class Spec:
    """The keys and values are those of the config, with nothing left to derive."""

    layout: dict[str, Literal["row", "col"]]
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    pingpong: bool
    schedule: str
    splits: int | None
    raster: str

    def choice(self, asked: Choice | None) -> Choice:
        """A call overrides the config, except that a data-parallel kernel has no code for anything else."""
        return asked if asked and self.schedule != "data_parallel" else (self.schedule, self.splits)


@functools.lru_cache(maxsize=65536)
def types_of(kernel: Kernel) -> Types:
    keys = manifest.decode(_TypeKeys, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    if keys.dtype.keys() != {"a", "b", "out"} or not {keys.dtype["out"], *keys.operands.values()} <= {*DTYPES}:
        raise manifest.damaged(kernel)
    try:
        form = Format.of(keys.dtype["a"], keys.dtype["b"], keys.precision, keys.group_size)
    except (ArgumentError, ArgumentTypeError):
        raise manifest.damaged(kernel) from None
    if form.b.block != keys.group_size:
        raise manifest.damaged(kernel)
    return Types(form, keys.dtype["out"], keys.epilogue, tuple(sorted(keys.operands.items())))


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    if spec.layout.keys() != {"a", "b"} or min(*spec.tile, *spec.warps, *spec.cluster, spec.stages) < 1:
        raise manifest.damaged(kernel)
    return spec


@functools.lru_cache(maxsize=65536)
def tiling_of(kernel: Kernel) -> Tiling:
    spec, types = spec_of(kernel), types_of(kernel)
    choices = spec.tile, spec.warps, spec.cluster, spec.stages, spec.pingpong, types.sums == 2, spec.raster
    return Tiling(*choices, types.format, kernel.skeleton, kernel.launch.resident or 1)
