"""The arguments with which a kernel runs one of its shapes, as plain data, for `verify`, `tune` and `export`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.ops.conv2d_arguments import Axis


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    order: str = "row"
    groups: int = 0  # that `experts` name
    group_size: int | None = None  # of a quantized weight


class Call(NamedTuple):
    arrays: dict[str, Array]
    operands: dict[str, Array | None]  # None for a scalar from the host
    out: Array
    options: dict[str, Any]


def gemm_extents(batch: tuple[int, ...], m: int, n: int) -> dict[str, tuple[int, ...]]:
    """Of each kind of operand."""
    return {"column": (n,), "row": (m,), "element": (*batch, m, n)}


def gemm(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    formula, batch = _formula(spec), (shape["batch"],) * (shape["batch"] > 1)
    m, k, n = shape["m"], shape["k"], shape["n"] // (1 + formula.gated)
    arrays = {"a": Array((*batch, m, k), spec["dtype"]["a"], spec["layout"]["a"]), "b": _b(spec, *batch, k, shape["n"])}
    operands = _operands(spec, formula, gemm_extents(batch, m, n))
    return Call(arrays, operands, Array((*batch, m, n), spec["dtype"]["out"]), {})


def grouped_gemm(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    formula, (tokens, experts, k, columns) = _formula(spec), (shape[key] for key in ("tokens", "experts", "k", "n"))
    n = columns // (1 + formula.gated)
    arrays = {"x": Array((tokens, k), spec["dtype"]["a"]), "w": _b(spec, experts, k, columns)}
    extents = gemm_extents((), tokens, n) | {"group": (experts,), "group_column": (experts, n)}
    out = Array((tokens, n), spec["dtype"]["out"])
    return Call(arrays | {"ends": Array((experts,), "int32")}, _operands(spec, formula, extents), out, {})


def moe_gemm(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    call = grouped_gemm(spec, shape)
    del call.arrays["ends"]
    call.arrays["experts"] = Array((shape["tokens"],), "int32", groups=shape["experts"])
    return call


def axes_of(shape: dict[str, int]) -> list[Axis]:
    half = shape["size"] // 2
    return [Axis(shape[key], shape["size"], shape["stride"], 1, half, half) for key in ("height", "width")]


def conv2d(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    formula, size, dtype = _formula(spec), shape["size"], spec["dtype"]["a"]
    out = (shape["batch"], *(axis.out for axis in axes_of(shape)), shape["filters"] // (1 + formula.gated))
    x = Array(tuple(shape[key] for key in ("batch", "height", "width", "channels")), dtype)
    w = Array((shape["filters"], size, size, shape["channels"] // shape["groups"]), dtype)
    operands = _operands(spec, formula, {"column": out[3:], "row": out[:3], "element": out})
    options = {"stride": shape["stride"], "padding": size // 2, "groups": shape["groups"]}
    return Call({"x": x, "w": w}, operands, Array(out, spec["dtype"]["out"]), options)


def attention(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    batch, heads, group, queries, keys = (shape[key] for key in ("batch", "heads", "group", "queries", "keys"))
    formula, dtype = epilogue.parse(spec["score"], epilogue.SCORE), spec["dtype"]
    arrays = {
        "q": Array((batch, heads, queries, spec["head_dim"]), dtype),
        "k": Array((batch, heads // group, keys, spec["head_dim"]), dtype),
        "v": Array((batch, heads // group, keys, spec["head_dim_v"]), dtype, spec["layout"]["v"]),
    }
    sizes = dict(zip("bhij", (batch, heads, queries, keys), strict=True))
    extents = {kind: tuple(sizes[axis] for axis in kind) for _, kind in formula.operands if "scalar" not in kind}
    out = Array((batch, heads, queries, spec["head_dim_v"]), dtype)
    return Call(arrays, _operands(spec, formula, extents), out, {"causal": spec["causal"]})


def _formula(spec: dict[str, Any]) -> Epilogue:
    return epilogue.parse(spec["epilogue"], epilogue.ANY)


def _b(spec: dict[str, Any], *shape: int) -> Array:
    return Array(shape, spec["dtype"]["b"], spec["layout"]["b"], group_size=spec.get("group_size"))


def _operands(
    spec: dict[str, Any], formula: Epilogue, extents: Mapping[str, tuple[int, ...]]
) -> dict[str, Array | None]:
    return {
        name: None if kind == "scalar" else Array(extents.get(kind, (1,)), spec["operands"][name])
        for name, kind in formula.operands
    }
