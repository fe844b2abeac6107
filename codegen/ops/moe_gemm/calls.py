"""The calls on which a mixture-of-experts kernel is checked and timed, and their reference."""

from typing import Any

from ...checks.calls import Array, Call
from ...checks.estimate import Mismatch
from ...checks.inputs import Values
from ..grouped_gemm.calls import Routing, uniform, with_indices
from ..grouped_gemm.reference import compare_by_expert


def call(spec: dict[str, Any], shape: dict[str, int], routing: Routing = uniform) -> Call:
    experts = Array((shape["tokens"],), "int32", draw=lambda random: routing(random, shape["tokens"], shape["experts"]))
    return with_indices(spec, shape, "experts", experts)


def compare(values: Values) -> tuple[Mismatch, str]:
    return compare_by_expert(values, values.arrays[2])
