"""The gradients of attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import ArgumentTypeError
from ...dtypes import KNOWN_DTYPES
from ...planning.operation import Caller, Operation
from ..attention import among_operands
from ..attention.infer import checked_causal, checked_scale, checked_window
from ..attention.masks import BITS
from . import bind, choose, infer
from .infer import ARRAYS, SEQUENCE_ARRAYS, Options

OPERATION = Operation(
    name="attention_backward",
    arrays=ARRAYS,
    optional_arrays=(*SEQUENCE_ARRAYS, BITS, infer.DLSE),
    options=Options,
    dtypes=KNOWN_DTYPES,
    infer=infer.infer,
    choose=choose.choose,
    bind=bind.bind,
    repack_advice="Give it contiguous rows that start on 16 bytes.",
    results=infer.result_names,
)


def attention_backward(
    self: Caller,
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    result: Any,
    lse: Any,
    /,
    *,
    layout: str = "bhsd",
    out_layout: str | None = None,
    causal: bool | str | None = None,
    scale: float | None = None,
    window: int | Sequence[int | None] | None = None,
    score: str | None = None,
    kv_lengths: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    sinks: Any = None,
    mask: Any = None,
    indices: Any = None,
    dropout: float | None = None,
    seed: Any = None,
    dlse: Any = None,
    wanted: Sequence[str] | None = None,
    out: Any = None,
    stream: object = None,
    sms: int | None = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """`(dq, dk, dv)`, from the `result` and `lse` that `attention` gave with the same options, and `dout`.

    `wanted` names other gradients in their place: any of q, k, v, sinks and the score's arrays.
    """
    if wanted is not None and not (isinstance(wanted, tuple | list) and all(isinstance(x, str) for x in wanted)):
        raise ArgumentTypeError(f"wanted must be a list of names, such as ['q', 'k'], and is {wanted!r}.")
    given = zip((*SEQUENCE_ARRAYS, infer.DLSE), (kv_lengths, cu_seqlens_q, cu_seqlens_k, dlse), strict=True)
    named |= {name: array for name, array in given if array is not None}
    if dropout and seed is None:
        raise ArgumentTypeError("dropout needs the seed= that the forward pass had.")
    options = Options(
        layout,
        out_layout,
        causal if causal is None else checked_causal(causal),
        scale if scale is None else checked_scale(scale),
        window if window is None else checked_window(window),
        score,
        *among_operands(self, q, named, sinks, mask, indices, dropout, seed),
        " ".join("qkv" if wanted is None else wanted),
    )
    return self._call(OPERATION, self._name, options, (dout, q, k, v, result, lse), operands, named, out, stream, sms)
