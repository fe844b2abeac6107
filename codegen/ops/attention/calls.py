"""The calls on which an attention kernel is checked and timed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.dtypes import FP8
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.ops.attention.infer import result_dtype
from cutlass_codegen.runtime.ops.attention.spec import SCORE

from ...checks.calls import Array, Call, Case, operands_of, shape_text
from ...checks.inputs import Inputs

_KEYS = ("batch", "heads", "group", "queries", "keys")


def call(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    batch, heads, group, queries, keys = (shape[key] for key in _KEYS)
    formula, dtype = epilogue.parse(spec["score"], SCORE), spec["dtype"]
    arrays = {
        "q": Array((batch, heads, queries, spec["head_dim"]), dtype),
        "k": Array((batch, heads // group, keys, spec["head_dim"]), dtype),
        "v": Array((batch, heads // group, keys, spec["head_dim_v"]), dtype, spec["layout"]["v"]),
    }
    if "kv_dtype" in spec:
        arrays |= {name: arrays[name]._replace(dtype=spec["kv_dtype"], scales=(-1, -1)) for name in "kv"}
    if dtype in FP8:
        arrays["q"] = arrays["q"]._replace(scales=(-1, -1))
    sizes = dict(zip("bhij", (batch, heads, queries, keys), strict=True))
    extents = {kind: tuple(sizes[axis] for axis in kind) for _, kind in formula.operands if "scalar" not in kind}
    outputs = {"out": Array((batch, heads, queries, spec["head_dim_v"]), result_dtype(dtype))}
    operands = operands_of(formula, spec["operands"], extents)
    if "mask" in spec:
        mask = (batch, heads if keys % 2 else 1, queries, keys)
        operands["mask"] = Array(mask, "bool", draw=functools.partial(_patchy, mask))
    dropout = {"dropout": 0.3, "seed": 0x123456789ABCDEF * keys % 2**63} if "dropout" in spec else {}
    return Call(spec, arrays, operands, outputs, {"causal": spec["causal"], **dropout})


def _patchy(shape: tuple[int, ...], random: numpy.random.Generator) -> Any:
    """Patches of 256 by 256 that are all hidden, all seen, or mixed."""
    odds = random.choice([0, 0.5, 1], (*shape[:2], *(ceil_div(size, 256) for size in shape[2:])), p=[0.3, 0.4, 0.3])
    rows, columns = (numpy.arange(size) // 256 for size in shape[2:])
    return random.random(shape, numpy.float32) < odds.astype(numpy.float32)[..., rows[:, None], columns]


def with_lse(call: Call) -> Call:
    lse = Array(call.outputs["out"].shape[:3], "fp32")
    return call._replace(outputs=call.outputs | {"lse": lse}, options=call.options | {"return_lse": True})


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; both causal alignments; a window; decoding with ragged lengths; very many keys; and more tiles than SMs."""

    def case(*sizes: int, kv_lengths: list[int] | None = None, sinks: str = "", **options: Any) -> Case:
        shape, shown = (
            dict(zip(_KEYS, sizes, strict=True)),
            options | ({"kv_lengths": kv_lengths} if kv_lengths else {}),
        )
        plain = call(spec, shape)
        lengths = {"kv_lengths": Array(sizes[:1], "int32", draw=lambda _: kv_lengths)} if kv_lengths else {}
        if sinks and "sinks" not in plain.operands:
            lengths["sinks"], shown["sinks"] = Array(sizes[1:2], sinks, scale=4), sinks
        label = " ".join([shape_text(shape), *(f"{key}={x}".replace(" ", "") for key, x in shown.items())])
        whole = plain._replace(operands=plain.operands | lengths, options=plain.options | options)
        return Case(label, whole, needs="sinks" * ("sinks" in lengths))

    m, n = spec["tile"]
    yield case(1, 1, 1, 3, 5)
    yield case(2, 2, 1, 2 * m + 7, n + 9, causal=True)
    yield case(1, 6, 3, m + 1, 3 * n + 1, causal="top_left")
    yield case(1, 2, 1, 2 * m, 6 * n + 8, causal=False, window=(n + 3, 17))
    yield case(3, 8, 4, 2, 12 * n, kv_lengths=[12 * n - 5, 0, n + 1])
    yield case(1, 2, 1, 3, 32_768, causal=False)
    yield case(3, 6, 3, 70, 9 * n, kv_lengths=[9 * n - 5, 0, 60], causal=True, sinks="fp32")
    yield case(1, 4, 2, 1, 8192, causal=False, sinks="bf16")
    yield case(1, sms // 2 + 3, 1, m + 8, (spec["stages"] + 1) * n + 8)


def peer(inputs: Inputs) -> Callable[[], Any]:
    import torch

    q, k, v = (x.to(inputs.outputs[0].dtype) for x in inputs.values().arrays)
    options = {
        "is_causal": bool(inputs.call.options["causal"]) and q.shape[2] > 1,
        "enable_gqa": q.shape[1] != k.shape[1],
    }
    if "mask" in inputs.call.spec:
        options |= {"attn_mask": inputs.operands["mask"], "is_causal": False}
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options)
