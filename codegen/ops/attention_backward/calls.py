"""The calls on which a backward kernel is checked and timed: the forward pass's, with its results as more inputs."""

from collections.abc import Iterator
from typing import Any

from cutlass_codegen.runtime.epilogue import parse
from cutlass_codegen.runtime.ops.attention.spec import SCORE

from ...checks.calls import Array, Call, Case, shape_text
from ..attention import calls as forward
from .reference import forward_results


def call(spec: dict[str, Any], shape: dict[str, int]) -> Call:
    return of_forward(forward.call(spec, shape))


def of_forward(plain: Call) -> Call:
    spec, (q, k, _), out = plain.spec, plain.arrays.values(), plain.outputs["out"]
    arrays = {"dout": out, **plain.arrays, "result": out, "lse": Array(q.shape[:3], "fp32")}
    outputs = {f"d{name}": x for name, x in plain.arrays.items()}
    kinds = dict(parse(spec["score"], SCORE).operands)
    if sinks := "sinks" not in kinds and plain.operands.get("sinks"):
        outputs["dsinks"] = Array(sinks.shape, "fp32")
    for name in spec["gradients"]:
        outputs[f"d_{name}"] = Array((*q.shape[:3], *k.shape[2:3] * ("j" in kinds[name])), "fp32")
    wanted = [*"qkv", *["sinks"] * bool(sinks), *spec["gradients"]]
    return Call(spec, arrays, plain.operands, outputs, plain.options | {"wanted": wanted}, forward_results)


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Each side in turn has tiles, so many queries stand beside the forward pass's cases of many keys."""
    rows, block = spec["tile"]
    for label, plain, _ in forward.awkward_cases(spec, sms):
        yield Case(label, of_forward(plain))
    shape = {"batch": 1, "heads": 2, "group": 2, "queries": 30 * block + 3, "keys": rows + 5}
    yield Case(shape_text(shape), call(spec, shape))
