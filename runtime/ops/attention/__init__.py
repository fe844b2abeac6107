"""Fused attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import ArgumentTypeError
from ...dtypes import KNOWN_DTYPES
from ...planning.operation import Caller, Operation
from ...product.weights import unwrap_scaled
from ...scaled import Scaled
from ..block_mask import BlockMask
from . import bind, choose, infer
from .dropout import passed
from .infer import Options, checked_causal, checked_flag, checked_scale, checked_window
from .masks import BITS
from .spec import SEQUENCE_ARRAYS

OPERATION = Operation(
    name="attention",
    arrays=("q", "k", "v"),
    optional_arrays=(*SEQUENCE_ARRAYS, "k.rest", "q.scales", "k.scales", "v.scales", BITS),
    outputs=("out", "lse"),
    options=Options,
    dtypes=KNOWN_DTYPES,
    infer=infer.infer,
    choose=choose.choose,
    bind=bind.bind,
    repack_advice="Give it contiguous rows that start on 16 bytes.",
)


def attention(
    self: Caller,
    q: Any,
    k: Any,
    v: Any,
    /,
    *,
    layout: str = "bhsd",
    out_layout: str | None = None,
    causal: bool | str | None = None,
    scale: float | None = None,
    window: int | Sequence[int | None] | None = None,
    score: str | None = None,
    kv_lengths: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    sinks: Any = None,
    mask: Any = None,
    indices: Any = None,
    dropout: float | None = None,
    seed: Any = None,
    return_lse: bool = False,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """`softmax(score(scale * q @ k.T)) @ v` for each head. A named kernel's config gives `causal` its default."""
    if not kv_lengths is page_table is cu_seqlens_q is cu_seqlens_k is None:
        given = zip(SEQUENCE_ARRAYS, (kv_lengths, page_table, cu_seqlens_q, cu_seqlens_k), strict=True)
        named |= {name: array for name, array in given if array is not None}
    blocks = chance = None
    if not sinks is mask is indices is dropout is seed is None:
        blocks, chance = among_operands(self, q, named, sinks, mask, indices, dropout, seed)
    if type(k) in (tuple, list):
        if len(k) != 2:
            raise ArgumentTypeError(f"k is a list of {len(k)}. It must be an array, or two for latent attention.")
        k, named["k.rest"] = k
    if isinstance(q, Scaled):
        q = unwrap_scaled(q, "q", named)[0]
    if isinstance(k, Scaled) or isinstance(v, Scaled):
        k, v = unwrap_scaled(k, "k", named)[0], unwrap_scaled(v, "v", named)[0]
    options = Options(
        layout,
        out_layout,
        causal if causal is None else checked_causal(causal),
        scale if scale is None else checked_scale(scale),
        window if window is None else checked_window(window),
        score,
        checked_flag("return_lse", return_lse),
        blocks,
        chance,
    )
    return self._call(OPERATION, self._name, options, (q, k, v), operands, named, out, stream, sms)


def among_operands(
    library: Caller, q: Any, named: dict[str, Any], sinks: Any, mask: Any, indices: Any, dropout: Any, seed: Any
) -> tuple[tuple[int, ...] | None, float | None]:
    """These go there, since a score may have one of such a name. It returns the options that they make."""
    blocks = None
    if isinstance(mask, BlockMask):
        named[BITS], blocks, mask = mask._bits, (*mask.block, *mask.shape), None
    named |= {name: x for name, x in (("sinks", sinks), ("mask", mask), ("indices", indices)) if x is not None}
    return blocks, passed(library, q, dropout, seed, named)
