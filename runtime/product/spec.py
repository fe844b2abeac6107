"""A kernel on the GEMM skeleton as the manifest describes it, and the types that it and a call must agree on."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..core import manifest
from ..core.archs import UNSTAGED_SKELETON
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import Kernel
from ..dtypes import ALL_DTYPES, DTYPES
from ..epilogue import ANY, Epilogue, parse
from ..formats import Format, scales_in
from ..integers import ceil_div, minimum
from .schedule import Choice, Tiling

INVARIANT_RUN = 32  # columns


class Types(NamedTuple):
    format: Format
    out: str
    epilogue: str
    operands: tuple[tuple[str, str], ...]  # the name and dtype of each of the epilogue's arrays, sorted
    outputs: tuple[tuple[str, str], ...] = ()  # the same for its named outputs
    addends: tuple[str, ...] = ()  # the dtype of each further product of a sum

    @property
    def formula(self) -> Epilogue:
        return parse(self.epilogue, ANY)

    @property
    def out_bytes(self) -> int:
        """All that is stored for one element. A computed index beside a whole matrix is taken to keep little of it."""
        outputs = self.formula.outputs
        whole = [name for name, x in outputs.items() if x.kind == "element"]
        names = whole or [name for name, x in outputs.items() if x.kind == "indexed"][:1]
        return sum(DTYPES[self.dtype_of(name)].size for name in names)

    @property
    def sums(self) -> int:
        return self.formula.sums

    @property
    def reduces_rows(self) -> bool:
        return any(x.kind == "row" for x in self.formula.named_outputs)

    def serves(self, other: "Types") -> bool:
        return self[1:] == other[1:] and self.format.serves(other.format)

    def dtype_of(self, output: str) -> str:
        return dict(self.outputs).get(output, self.out)

    def keys(self) -> dict[str, Any]:
        """As a config has them."""
        return {
            "dtype": {"a": self.format.a.dtype, "b": self.format.b.dtype, "out": self.out},
            "precision": self.format.precision,
            "group_size": self.format.b.block,
            "scales": self.format.scale_keys,
            "epilogue": self.epilogue,
            "operands": dict(self.operands),
            "outputs": dict(self.outputs),
            "addends": list(self.addends),
        }


@dataclass(frozen=True)
class _TypeKeys:
    dtype: dict[str, str]
    precision: str
    group_size: int | None
    epilogue: str
    operands: dict[str, str]
    outputs: dict[str, str] | None
    scales: dict[str, tuple[int, int]] | None
    addends: tuple[str, ...] | None


class Strip(NamedTuple):
    """The part of a tile that a warp finishes, as `strip.cuh` describes it."""

    slices: int
    stride: int  # in rows, from one slice to the next
    columns: int

    def count_down(self, rows: int) -> int:
        """The strips that start within this many rows of the output."""
        height, interleaved = self.slices * self.stride, self.stride // 16
        return rows // height * interleaved + minimum(ceil_div(rows % height, 16), interleaved)


@dataclass(frozen=True)
class _StripKeys:
    strip: tuple[int, int, int]
    invariant: bool = False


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
    late_bytes: int = 0  # of the operands that a tile's epilogue must wait for
    cluster_k: int = 1
    swizzle: int = 0
    staged_addends: bool = False
    abreast: int = 1  # of a grouped product's listed tiles, how many a cluster takes at once

    def choice(self, asked: Choice | None) -> Choice:
        """A call overrides the config, except that a data-parallel kernel has no code for anything else."""
        return asked if asked and self.schedule != "data_parallel" else (self.schedule, self.splits)


@functools.lru_cache(maxsize=65536)
def types_of(kernel: Kernel) -> Types:
    keys = manifest.decode(_TypeKeys, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    outputs = keys.outputs or {}
    if keys.dtype.keys() != {"a", "b", "out"} or not {keys.dtype["out"], *outputs.values()} <= {*DTYPES}:
        raise manifest.damaged(kernel)
    if not {*keys.operands.values()} <= {*ALL_DTYPES}:
        raise manifest.damaged(kernel)
    try:
        form = Format.of(
            keys.dtype["a"], keys.dtype["b"], keys.precision, keys.group_size, scales=scales_in(keys.scales or {})
        )
    except (ArgumentError, ArgumentTypeError):
        raise manifest.damaged(kernel) from None
    if form.b.block != keys.group_size:
        raise manifest.damaged(kernel)
    named = tuple(sorted(keys.operands.items())), tuple(sorted(outputs.items()))
    return Types(form, keys.dtype["out"], keys.epilogue, *named, keys.addends or ())


@functools.lru_cache(maxsize=65536)
def strip_of(kernel: Kernel) -> Strip:
    """Only a kernel whose epilogue has named outputs records it."""
    return Strip(*manifest.decode(_StripKeys, kernel.spec, f"the manifest's kernel '{kernel.name}'").strip)


@functools.lru_cache(maxsize=65536)
def row_run_of(kernel: Kernel) -> int:
    """The columns that a reduction into `[m]` takes together, before it combines their results."""
    keys = manifest.decode(_StripKeys, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    return INVARIANT_RUN if keys.invariant else keys.strip[2]


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    stages = 1 if kernel.skeleton == UNSTAGED_SKELETON else spec.stages
    if spec.layout.keys() != {"a", "b"} or min(*spec.tile, *spec.warps, *spec.cluster, spec.cluster_k, stages) < 1:
        raise manifest.damaged(kernel)
    if spec.abreast not in (1, spec.cluster[0]):
        raise manifest.damaged(kernel)
    return spec


@functools.lru_cache(maxsize=65536)
def tiling_of(kernel: Kernel) -> Tiling:
    spec, types = spec_of(kernel), types_of(kernel)
    choices = spec.tile, spec.warps, spec.cluster, spec.stages, spec.pingpong, types.sums, spec.raster
    return Tiling(
        *choices,
        types.format,
        kernel.skeleton,
        kernel.launch.resident or 1,
        types.formula.finishes_fragments,
        spec.late_bytes,
        spec.cluster_k,
        sum(x.kind == "column" for x in types.formula.statements),
        spec.swizzle,
    )


def tiling_for(kernel: Kernel, rows: int) -> Tiling:
    """As the cost model sees it. Blocks abreast work apart, and none idles, where a group's tiles do not fill them."""
    spec, tiling = spec_of(kernel), tiling_of(kernel)
    apart = ceil_div(rows, spec.tile[0]) % spec.abreast
    return tiling._replace(cluster=(1, spec.cluster[1])) if apart else tiling
