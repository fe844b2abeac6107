"""The problems that `codegen bench` times."""

import itertools
import math
import random
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ruamel.yaml import YAML

from ..ops import check, gemm_verify


@dataclass(frozen=True)
class GemmWorkload:
    op: ClassVar[str] = "gemm"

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
    precision: str | None = None

    @property
    def label(self) -> str:
        words = [
            gemm_verify.shape_text(vars(self)),
            self.dtype,
            "/".join(self.layout) * (self.layout != ("row", "col")),
        ]
        return " ".join(filter(None, [*words, self.precision, self.epilogue]))

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.batch


@dataclass(frozen=True)
class AttentionWorkload:
    op: ClassVar = "attention"

    suite: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    dtype: str = "fp16"
    group: int = 1
    causal: bool = False
    page: int = 0  # if not 0, we are also timed on a cache with pages of this size

    @property
    def label(self) -> str:
        shape = {key: getattr(self, key) for key in ("batch", "heads", "group", "queries", "keys")}
        return f"{check.shape_text(shape)} d{self.head_dim} {self.dtype}" + " causal" * self.causal

    @property
    def flops(self) -> int:
        """Of the scores that the mask leaves."""
        side = min(self.queries, self.keys)
        scores = self.queries * self.keys if not self.causal else self.queries * side - side * (side - 1) // 2
        return 4 * self.batch * self.heads * scores * self.head_dim


@dataclass(frozen=True)
class ConvWorkload:
    """With a bias and a ReLU, and padded by half the filter."""

    op: ClassVar = "conv2d"

    suite: str
    batch: int
    height: int
    width: int
    channels: int
    filters: int
    size: int
    stride: int
    dtype: str = "fp16"
    groups: int = 1

    @property
    def label(self) -> str:
        image = f"{self.batch}x{self.height}x{self.width}x{self.channels}"
        words = [image, f"to {self.filters}", f"{self.size}x{self.size}", f"stride {self.stride}" * (self.stride > 1)]
        return " ".join(filter(None, [*words, f"{self.groups} groups" * (self.groups > 1), self.dtype]))


@dataclass(frozen=True)
class GroupedWorkload:
    op: ClassVar = "grouped"

    suite: str
    tokens: int
    experts: int
    k: int
    n: int
    dtype: str = "bf16"
    skewed: bool = False
    sorts: bool = False  # the tokens come in any order

    @property
    def label(self) -> str:
        words = f"{self.tokens} tokens, {self.experts} experts, {self.k} to {self.n} {self.dtype}"
        return words + " skewed" * self.skewed + " unsorted" * self.sorts


@dataclass(frozen=True)
class MoeWorkload:
    op: ClassVar = "moe"

    suite: str
    tokens: int
    experts: int
    top_k: int
    width: int
    hidden: int
    dtype: str = "bf16"

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, top {self.top_k} of {self.experts}, {self.width} to {self.hidden} {self.dtype}"


@dataclass(frozen=True)
class QuantizedWorkload(GemmWorkload):
    """The peer multiplies by the dequantized weight."""

    op: ClassVar = "quantized"

    bits: int = 4
    group_size: int = 128

    @property
    def label(self) -> str:
        return f"{super().label} by int{self.bits}"


Workload = GemmWorkload | QuantizedWorkload | AttentionWorkload | ConvWorkload | GroupedWorkload | MoeWorkload


def suites() -> dict[str, list[Workload]]:
    document = YAML(typ="safe", pure=True).load(Path(__file__).with_name("suites.yaml"))
    return {name: [x for entry in entries for x in _expand(name, **entry)] for name, entries in document.items()}


def random_shapes(count: int, seed: int, low: int, high: int) -> list[list[int]]:
    draw = random.Random(seed).uniform
    return [[8 * round(math.exp(draw(math.log(low), math.log(high))) / 8) for _ in range(3)] for _ in range(count)]


def _expand(suite: str, op: str = "gemm", **entry: Any) -> list[Workload]:
    kind: Any = next(kind for kind in typing.get_args(Workload) if kind.op == op)
    shapes = random_shapes(**entry.pop("random")) if "random" in entry else entry.pop("shapes")
    layouts = [{"layout": tuple(layout)} for layout in entry.pop("layouts", ())] or [{}]
    cases = itertools.product(entry.pop("dtypes", ["bf16"]), layouts, shapes)
    return [kind(suite, *shape, dtype=dtype, **layout, **entry) for dtype, layout, shape in cases]
