"""The attention that `codegen bench` times. `suites.yaml` lists the suites, and `bench` has the peers."""

import functools
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_codegen.runtime.library import Library
from cutlass_codegen.runtime.ops.attention.infer import LATENT, WIDE

from ...bench.workloads import Benchmarks, ShapeOptions, Workload
from ...checks.calls import shape_text


@dataclass(frozen=True)
class AttentionWorkload(Workload):
    KIND: ClassVar = "attention"

    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    group: int = 1
    causal: bool = False
    dtype: str = "fp16"
    page: int = 0  # if not 0, we are also timed on a cache with pages of this size
    peers: tuple[str, ...] = ("cudnn", "flash2")
    # Each of these three has a contest of its own, in `serving`.
    sinks: bool = False
    fp8_cache: bool = False
    mask: str = ""  # "documents" or "blocks"
    fp8_q: bool = False  # beside an fp8 cache, which then has no pages
    window: int | None = None  # of a call with sinks

    @property
    def head_dim_v(self) -> int:
        return min(self.head_dim, WIDE)

    @property
    def label(self) -> str:
        shape = {key: getattr(self, key) for key in ("batch", "heads", "group", "queries", "keys")}
        words = " causal" * self.causal + f" window {self.window}" * bool(self.window) + " sinks" * self.sinks
        words += " fp8 cache" * self.fp8_cache + " and q" * self.fp8_q + f" masked by {self.mask}" * bool(self.mask)
        return f"{shape_text(shape)} d{self.head_dim} {self.dtype}{words}"

    @property
    def flops(self) -> int:
        """Of the scores that the mask leaves."""
        side = min(self.queries, self.keys)
        scores = self.queries * self.keys if not self.causal else self.queries * side - side * (side - 1) // 2
        scores = min(scores, self.queries * (self.window or self.keys))
        return 2 * self.batch * self.heads * scores * (self.head_dim + self.head_dim_v)

    def contest(self, library: Library) -> Any:
        if self.head_dim == LATENT:
            return _serving().LatentContest(self)
        if self.sinks:
            return _serving().SinksContest(library, self)
        if self.fp8_q:
            return _serving().NarrowContest(library, self)
        if self.fp8_cache:
            return _serving().CacheContest(library, self)
        return _serving().MaskContest(library, self) if self.mask else _bench().AttentionContest(self)


def _of_shape(sizes: dict[str, Any], options: ShapeOptions) -> Workload:
    return AttentionWorkload(
        "attention shapes", head_dim=options.head_dim, dtype=options.dtype, causal=options.causal, **sizes
    )


_bench = functools.partial(importlib.import_module, ".bench", __package__)  # it imports torch
_serving = functools.partial(importlib.import_module, ".serving", __package__)
BENCHMARKS = Benchmarks(
    Path(__file__).with_name("suites.yaml"),
    (AttentionWorkload,),
    "attention-reference",
    _of_shape,
    lambda: _bench().growing(),
)
