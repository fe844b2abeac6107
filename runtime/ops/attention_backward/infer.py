"""Checks a call as the forward pass would be checked, and declares the gradients."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError, suggestion
from ...dtypes import FLOATS, FP8
from ...epilogue import MAIN, SCALARS
from ...planning.call import Call
from ...planning.views import View
from ...product.outputs import result_type
from ..attention import infer as forward
from ..attention.infer import LAYOUTS, MAX_HEAD_DIM, by_heads

ARRAYS = ("dout", "q", "k", "v", "result", "lse")
SEQUENCE_ARRAYS = ("kv_lengths", "cu_seqlens_q", "cu_seqlens_k")
DLSE = "lse.gradient"
_OWN = ("q", "k", "v", "sinks")


class Options(NamedTuple):
    """All but the last are as the forward pass has them."""

    layout: str
    out_layout: str | None
    causal: str | None
    scale: float | None
    window: tuple[int, ...] | None
    score: str | None
    mask_blocks: tuple[int, ...] | None
    dropout: float | None
    wanted: str  # names, with spaces between


SHARED_OPTIONS = Options._fields[:-1]


class Checked(NamedTuple):
    """The views have the forward pass's axes."""

    forward: forward.Checked
    dout: View
    dlse: View | None
    gradients: dict[str, View]  # of those of q, k, v and sinks that are wanted
    of_operands: dict[str, View]  # [b, h, i], and then [j] if the operand has that axis


def result_names(options: Options) -> tuple[str, ...]:
    return tuple([f"d{name}" if name in _OWN else f"d_{name}" for name in options.wanted.split()])


def infer(call: Call[Options]) -> Checked:
    options, arrays = call.options, call.arrays
    check_differentiable(call.operands, arrays["k"].dtype, (0, *arrays["v"].shape)[-1])
    shared = {name: getattr(options, name) for name in SHARED_OPTIONS}
    results = [arrays["result"]._replace(name=MAIN), arrays["lse"]]
    given: Any = dataclasses.replace(call, outputs=results, declared=[])
    given.options = forward.Options(**shared, return_lse=True)
    checked = forward.infer(given)
    for name, like in (("dout", "result"), (DLSE, "lse")):
        if (x := arrays.get(name)) and (x.shape, x.dtype) != (arrays[like].shape, arrays[like].dtype):
            raise ArgumentError(
                f"the gradient of {like} is {x.dtype} {list(x.shape)}, and must be as that is:"
                f" {arrays[like].dtype} {list(arrays[like].shape)}."
            )

    names, wanted = result_names(options), options.wanted.split()
    if not names or len({*names}) < len(names):
        raise ArgumentError(f"wanted is {wanted}, and must name one gradient or more, each once.")
    call.result_type = result_type(names)
    views = {name: _gradient(call, checked, name, result) for name, result in zip(wanted, names, strict=True)}
    dout = by_heads(arrays["dout"], LAYOUTS[options.out_layout or options.layout], "cu_seqlens_q", checked.sequences)
    dlse = (x := arrays.get(DLSE)) and x.broadcast(checked.q.shape[:3])
    own = {name: views.pop(name) for name in wanted if name in _OWN}
    return Checked(checked, dout, dlse, own, views)


def check_differentiable(named: Collection[str], kv_dtype: str, head_dim_v: int) -> None:
    if "page_table" in named:
        raise ArgumentError("a paged cache has no backward pass.")
    if kv_dtype in FP8:
        raise ArgumentTypeError(f"k is {kv_dtype}, and attention has a backward pass only in fp16 and bf16.")
    if head_dim_v > MAX_HEAD_DIM:
        raise ArgumentError(f"v has head size {head_dim_v}, and the backward pass takes up to {MAX_HEAD_DIM}.")


def _gradient(call: Call[Options], checked: forward.Checked, name: str, result: str) -> View:
    if name in ("q", "k", "v"):
        x, starts = call.arrays[name], "cu_seqlens_q" if name == "q" else "cu_seqlens_k"
        turned = len(x.shape) == 4 and 0 < x.strides[1] < x.strides[2]  # it is laid out as its array is
        view = call.output(x.shape, x.dtype, result, (0, 2, 1, 3) if turned else None)
        return by_heads(view, LAYOUTS[call.options.layout], starts, checked.sequences)
    if name == "sinks" and checked.sinks:
        return call.output(checked.sinks.shape, "fp32", result)
    kinds = {x: kind for x, kind in checked.formula.operands if kind != "scalar" and x not in _OWN}
    if name not in kinds:
        raise ArgumentError(f"wanted has '{name}', which is no array. {suggestion(name, [*_OWN, *kinds])}")
    if not isinstance(operand := checked.operands[name], View) or operand.dtype not in FLOATS:
        raise ArgumentTypeError(f"{name} is not fp16, bf16 or fp32, so it has no gradient.")
    axes, packed = "" if kinds[name] in SCALARS else kinds[name], "cu_seqlens_q" in checked.sequences
    if packed and {"b", "j"} & {*axes}:
        raise ArgumentError(
            f"in a batch that is packed by cu_seqlens_q, {checked.formula.written(name)} has no gradient."
        )
    shape = checked.extents("bhij" if "j" in axes else "bhi")
    view = call.output((1, *shape[1:]) if packed else shape, "fp32", result)
    if "j" in axes and shape[3] > 1 and view.strides[3] != 1:
        raise ArgumentError(f"{result} must be contiguous along its last axis.")
    return view.broadcast(shape)
