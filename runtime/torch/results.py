"""Empty results for each operation, from sizes that may be symbolic. The real op fills in these same tensors.

Packed results start as zeros, because their padding is never written.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import epilogue
from ..dtypes import DTYPES, dtype_name
from ..formats import Format
from ..ops.conv2d_arguments import Axis
from ..ops.pack_filter import PackedFilter, Packing
from ..ops.quantize import TERMS
from ..quantized.layout import Layout

Specs = Sequence[dict[str, Any]]  # of the kernels that a call names


def gemm(named: Specs, a: Any, b: Any, /, **options: Any) -> list[Any]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [_product(named, a, (*batch, a.shape[-2]), b.shape[-1], options)]


def grouped_gemm(named: Specs, x: Any, w: Any, ends: Any, /, **options: Any) -> list[Any]:
    return [_product(named, x, x.shape[:1], w.shape[-1], options)]


def moe_gemm(named: Specs, x: Any, w: Any, experts: Any, /, **options: Any) -> list[Any]:
    return [_product(named, x, (*experts.shape, *x.shape[1:-1]), w.shape[-1], options)]


def moe(named: Specs, x: Any, w_in: Any, w_out: Any, /, *routing: Any, **options: Any) -> list[Any]:
    return [x.new_empty((x.shape[0], w_out.shape[-1]))]


def conv2d(
    named: Specs,
    x: Any,
    w: Any,
    /,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    layout: str = "nhwc",
    **options: Any,
) -> list[Any]:
    first = layout == "nchw"
    if isinstance(w, PackedFilter):
        filters, *taps = w.packing[:3]
    else:
        filters, taps = w.shape[0], list(w.shape[2:] if first else w.shape[1:3])
    sizes, image = [], x.permute(0, 2, 3, 1) if first else x
    for size, count, step, spacing, sides in zip(
        image.shape[1:3], taps, *map(_pair, (stride, dilation, padding)), strict=True
    ):
        if isinstance(sides, str):
            sizes.append((size + step - 1) // step if sides == "same" else Axis(size, count, step, spacing, 0, 0).out)
        else:
            sizes.append(Axis(size, count, step, spacing, *_pair(sides)).out)
    out = _product(named, x, (x.shape[0], *sizes), filters, options)
    if first:  # as in torch, the result lies in memory as the input does
        out = out.permute(0, 3, 1, 2)
        return [out if x.stride(1) == 1 else out.new_empty(out.shape)]
    return [out]


def attention(
    named: Specs, q: Any, k: Any, v: Any, /, *, layout: str = "bhsd", out_layout: str | None = None, **options: Any
) -> list[Any]:
    rows = tuple(q.shape[:-1])
    if options.get("cu_seqlens_q") is not None:
        lse = rows[::-1]
    else:
        turned = (rows[0], rows[2], rows[1])
        lse, rows = rows if layout == "bhsd" else turned, rows if out_layout in (None, layout) else turned
    out = q.new_empty((*rows, v.shape[-1]))
    return [out, q.new_empty(lse, dtype=torch.float32)] if options.get("return_lse") else [out]


def pack_filter(named: Specs, w: Any, /, *, layout: str = "oihw", dtype: object = None, **options: Any) -> list[Any]:
    packing = Packing.of(w.shape, layout, dtype_name(dtype or w.dtype))
    return [w.new_zeros(torch.sym_max(packing.filter_elements + packing.tap_elements, 1), dtype=_torch(packing.dtype))]


def quantize(named: Specs, w: Any, /, *, bits: int = 4, group_size: int | None = 128, **options: Any) -> list[Any]:
    layout = Layout(tuple(w.shape), bits, group_size, TERMS)
    return [w.new_empty(layout.words_shape, dtype=torch.int32), w.new_zeros(layout.factors_shape)]


def _product(named: Specs, x: Any, rows: Sequence[Any], columns: Any, options: dict[str, Any]) -> Any:
    formula = options.get("epilogue") or (named[0]["epilogue"] if named else None)
    dtype = dtype_name(x.dtype)
    usual, offered = Format(dtype, dtype).default_out, [s["dtype"]["out"] for s in named if s["dtype"]["a"] == dtype]
    out = dtype_name(options.get("out_dtype") or (offered[0] if offered and usual not in offered else usual))
    return x.new_empty((*rows, columns // (1 + epilogue.parse(formula, epilogue.ANY).gated)), dtype=_torch(out))


def _torch(dtype: str) -> Any:
    return getattr(torch, DTYPES[dtype].array_name)


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[1]) if isinstance(value, tuple) else (value, value)
