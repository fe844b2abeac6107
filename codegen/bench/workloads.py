"""The problems that `codegen bench` times. Each operation has its own kinds, and a `suites.yaml` that lists them.

An entry of a suite stands for every combination of its `shapes`, `dtypes` and `layouts`. In place of `shapes`, `random`
draws log-uniform multiples of 8. Its `kind` names a workload class, and its other keys are that class's fields. A long
suite is the name of a file that holds its entries.
"""

import abc
import itertools
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ruamel.yaml import YAML

from cutlass_codegen.runtime.library import Library

if TYPE_CHECKING:  # it imports torch
    from .contest import Contest


@dataclass(frozen=True)
class Workload(abc.ABC):
    KIND: ClassVar[str]

    suite: str
    model: str = field(default="", kw_only=True)  # the first that has this layer

    @property
    def title(self) -> str:
        return f"{self.model}: {self.label}" if self.model else self.label

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @abc.abstractmethod
    def contest(self, library: Library) -> "Contest":
        """Draws one set of inputs."""


class ShapeOptions(NamedTuple):
    """What the command line says of each `--shape`. An operation takes those that apply to it."""

    dtype: str
    layout: tuple[str, str]
    epilogue: str | None
    bits: int | None
    head_dim: int
    causal: bool


class Growing(NamedTuple):
    """Calls that differ in one size, as a service's do, for timing the host."""

    label: str
    sizes: range
    call: Callable[[Library, int], Callable[[], object]]  # makes the views for one size beforehand


class Benchmarks(NamedTuple):
    suites: Path | None
    kinds: Sequence[type[Workload]]  # the first is the default
    default_suite: str
    of_shape: Callable[[dict[str, int], ShapeOptions], Workload] | None = None
    growing: Callable[[], Iterable[Growing]] = tuple


def suite_names(benchmarks: Iterable[Benchmarks]) -> list[str]:
    """Every command needs these as it starts, and parsing the files would add a tenth of a second to that."""
    text = "".join(x.suites.read_text("utf-8") for x in benchmarks if x.suites)
    return list(dict.fromkeys(re.findall(r"^([\w-]+):", text, re.MULTILINE)))


def read_suites(benchmarks: Iterable[Benchmarks], seed: int = 0) -> dict[str, list[Workload]]:
    """Several operations may add to one suite. `seed` is that of the random shapes."""
    suites: dict[str, list[Workload]] = {}
    for path, kinds in ((x.suites, x.kinds) for x in benchmarks if x.suites):
        for name, listed in _read(path).items():
            for entry in _read(path.with_name(listed)) if isinstance(listed, str) else listed:
                suites.setdefault(name, []).extend(_expand(name, kinds, seed, **entry))
    return suites


def random_shapes(seed: int, count: int, low: int, high: int) -> list[list[int]]:
    draw = random.Random(seed).uniform
    return [[8 * round(math.exp(draw(math.log(low), math.log(high))) / 8) for _ in range(3)] for _ in range(count)]


def _read(path: Path) -> Any:
    return YAML(typ="safe", pure=True).load(path)


def _expand(suite: str, kinds: Sequence[type[Workload]], seed: int, kind: str = "", **entry: Any) -> list[Workload]:
    make: Any = next(x for x in kinds if kind in ("", x.KIND))
    shapes = random_shapes(seed, **entry.pop("random")) if "random" in entry else entry.pop("shapes")
    layouts = [{"layout": tuple(layout)} for layout in entry.pop("layouts", ())] or [{}]
    cases = itertools.product(entry.pop("dtypes", ["bf16"]), layouts, shapes)
    return [make(suite, *shape, dtype=dtype, **layout, **entry) for dtype, layout, shape in cases]
