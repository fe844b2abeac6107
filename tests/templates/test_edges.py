"""The largest kernels that the rules accept do compile. Each is one step from one that they refuse."""

import pytest

from codegen.errors import RuleError
from codegen.render import render
from runtime.compile import cache

from ..support.helpers import design


def widths(rows, depth):
    return [{"tile": [rows, columns, depth]} for columns in range(8, 1025, 8)]


def heads(rows, keys):
    return [{"head_dim": size, "tile": [rows, keys]} for size in range(8, 257, 8)]


def blocks(rows):
    return [{"tile": [rows, keys]} for keys in range(16, 257, 16)]


PLAIN, INT4 = {"schedule": "data_parallel", "stages": 2}, {"dtype": {"a": "bf16", "b": "int4"}}
PORTABLE, ATTENTION = {"arch": "sm_90", "stages": 2}, {"op": "attention"}
# The keys that stay, and ever larger values for the rest.
EDGES = {
    "three warpgroups": (PLAIN | {"warps": "12x1"}, widths(192, 64)),
    "whichever warps fit": ({}, widths(192, 64)[:26]),
    "three warpgroups along N": (PLAIN | {"warps": "4x3"}, widths(64, 32)),
    "four warpgroups": (PLAIN | {"warps": "16x1"}, widths(256, 64)),
    "two teams of two": (PLAIN | {"warps": "8x1", "pingpong": True}, widths(128, 64)),
    "one warpgroup": (PLAIN | {"warps": "4x1"}, widths(192, 64)),
    "stream-K": ({"warps": "12x1", "schedule": "stream_k"}, widths(192, 64)),
    "operands": (PLAIN | {"warps": "8x1", "epilogue": "acc * c[m, n] + d[m, n] + bias[n]"}, widths(128, 64)),
    "int8": (PLAIN | {"dtype": "int8", "warps": "12x1"}, widths(192, 128)),
    "promoted fp8": (PLAIN | {"dtype": "e4m3", "warps": "12x1"}, widths(192, 128)),
    "B in registers": (
        PLAIN | {"dtype": "int8", "layout": {"b": "row"}, "warps": "1x12"},
        [{"tile": [rows, 192, 128]} for rows in range(16, 257, 16)],
    ),
    "int4": (PLAIN | INT4 | {"warps": "1x12"}, [{"tile": [rows, 192, 128]} for rows in range(16, 257, 16)]),
    "a gather": (PLAIN | {"op": "conv2d", "warps": "12x1"}, widths(192, 64)),
    "a gather for four warpgroups": (PLAIN | {"op": "moe_gemm", "warps": "16x1"}, widths(256, 64)),
    "stages": ({"tile": "64x8x16"}, [{"stages": count} for count in range(2, 200)]),
    "depth": (PLAIN, [{"tile": [64, 64, depth]} for depth in range(16, 1025, 16)]),
    "a cluster": ({"op": "grouped_gemm", "tile": "256x128x64"}, [{"cluster": [m, 1]} for m in range(1, 17)]),
    "heads on three warpgroups": (ATTENTION | {"warps": "12x1"}, heads(192, 16)),
    "heads on two": (ATTENTION | {"warps": "8x1"}, heads(256, 16)),
    "keys on three": (ATTENTION | {"warps": "12x1", "head_dim": 8}, blocks(192)),
    "keys on one": (ATTENTION | {"warps": "4x1", "head_dim": 64, "score": "s + x[i, j]"}, blocks(128)),
    "portable columns": (PORTABLE | {"warps": "4x4"}, widths(128, 32)),
    "portable heads": (PORTABLE | ATTENTION | {"warps": "16x1"}, heads(256, 16)),
}


def largest(keys, ladder):
    for step in reversed(ladder):
        try:
            return design(**keys, **step)
        except RuleError:
            continue
    raise AssertionError("the rules accept none")


@pytest.mark.parametrize(
    "edge", [pytest.param(x, marks=[pytest.mark.slow] * ("on three warp" not in x)) for x in EDGES]
)
def test_the_largest_that_is_accepted_compiles(edge):
    assert cache.compile_cached(render(largest(*EDGES[edge]))).cubin


@pytest.mark.parametrize("keys", [{"tile": [192, 208, 64]}, {"op": "attention", "head_dim": 224, "tile": [192, 16]}])
def test_a_wgmma_must_fit_in_the_registers_that_a_thread_starts_with(keys):
    with pytest.raises(RuleError, match="registers"):
        design(**keys, warps=[12, 1])
