"""The problems that `codegen bench` times."""

import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..ops.gemm_verify import shape_text


@dataclass(frozen=True)
class Workload:
    suite: str
    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bf16"
    layout: tuple[str, str] = ("row", "col")
    epilogue: str | None = None
    peer: str = "cublas"
    against_data_parallel: bool = False

    @property
    def label(self) -> str:
        words = [shape_text(vars(self)), self.dtype, "/".join(self.layout) * (self.layout != ("row", "col"))]
        return " ".join(filter(None, [*words, self.epilogue]))

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.batch


def suites() -> dict[str, list[Workload]]:
    document = YAML(typ="safe", pure=True).load(Path(__file__).with_name("suites.yaml"))
    return {name: [x for entry in entries for x in _expand(name, **entry)] for name, entries in document.items()}


def random_shapes(count: int, seed: int, low: int, high: int) -> list[list[int]]:
    draw = random.Random(seed).uniform
    return [[8 * round(math.exp(draw(math.log(low), math.log(high))) / 8) for _ in range(3)] for _ in range(count)]


def _expand(suite: str, **entry: Any) -> list[Workload]:
    shapes = random_shapes(**entry.pop("random")) if "random" in entry else entry.pop("shapes")
    cases = itertools.product(entry.pop("dtypes", ["bf16"]), entry.pop("layouts", [("row", "col")]), shapes)
    return [
        Workload(suite, m, n, k, math.prod(batch), dtype, tuple(layout), **entry)
        for dtype, layout, (m, n, k, *batch) in cases
    ]
