"""An attention kernel as the manifest describes it, and the language of its score."""

import functools
from dataclasses import dataclass
from typing import Literal

from ...core import manifest
from ...core.manifest import Kernel
from ...dtypes import ALL_DTYPES
from ...epilogue import CALL_OPTIONS, SCALARS, SCORE_KINDS, Dialect

SEQUENCE_ARRAYS = ("kv_lengths", "page_table", "cu_seqlens_q", "cu_seqlens_k")
SCORE = Dialect(
    name="score",
    terms=("s", "b", "h", "i", "j", "q_len", "kv_len", "inf"),
    kinds=(*SCALARS, *SCORE_KINDS),
    reserved=(
        *CALL_OPTIONS,
        *SEQUENCE_ARRAYS,
        "layout",
        "out_layout",
        "causal",
        "scale",
        "window",
        "score",
        "return_lse",
    ),
    indices="{0}[()], or some of b, h, i and j in that order, as in {0}[h] or {0}[b, i, j]",
    uses=(("s",),),
    must_use="'s', the scaled score",
)


@dataclass(frozen=True)
class Spec:
    """An attention kernel in the manifest, by the keys of the config."""

    dtype: str
    head_dim: int
    head_dim_v: int
    layout: dict[str, Literal["row", "col"]]
    tile: tuple[int, int]
    warps: tuple[int, int]
    stages: int
    causal: Literal[False, True, "top_left"]
    score: str
    operands: dict[str, str]
    shapes: tuple[dict[str, int], ...]
    kv_dtype: str | None = None  # if it is fp8
    mask: bool = False
    dropout: bool = False
    wide_v: bool = False


@functools.lru_cache(maxsize=65536)
def spec_of(kernel: Kernel) -> Spec:
    spec = manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    known = (
        spec.layout.keys() == {"v"}
        and {spec.dtype, spec.kv_dtype or spec.dtype, *spec.operands.values()} <= ALL_DTYPES.keys()
    )
    if not known or min(*spec.tile, *spec.warps, spec.head_dim, spec.head_dim_v) < 1:
        raise manifest.damaged(kernel)
    return spec
