"""The rules of grouped products and of the number formats, and their float64 reference."""

import numpy
import pytest

from runtime import epilogue
from runtime.formats import Format
from runtime.ops.grouped_gemm.infer import GROUPED

from ..support import reference
from .configs import kernel


@pytest.mark.parametrize(
    ("op", "dtype", "line", "facts"),
    [
        ("gemm", "bf16", "precision: tf32", ["precision: ", "must be 'full'"]),
        ("gemm", "fp32", "layout: {a: col}", ["layout: ", "needs a: row"]),
        ("gemm", "e4m3", "tile: 192x256x128", ["tile: ", "registers", "nearest that works"]),
        ("gemm", "int8", "tile: 128x72x128", ["tile: ", "multiple of 16", "[128, 80, 128]"]),
        ("gemm", "int8", "tile: 128x128x16", ["tile: ", "multiple of 32"]),
        ("gemm", "fp32", "warps: 8x1", ["warps: ", "through registers", "[1, 4]"]),
        ("gemm", "int8", "layout: {a: col}", ["layout: ", "needs a: row"]),
        ("gemm", "fp32", "pingpong: true", ["pingpong: ", "one team"]),
        ("gemm", "bf16", "epilogue: acc * s[e]", ["epilogue: ", "unknown index"]),
        ("grouped_gemm", "bf16", "schedule: split_k", ["schedule: ", "on the device"]),
        ("moe_gemm", "bf16", "tile: 128x128x32", ["tile: ", "its K is 64"]),
        ("moe_gemm", "bf16", "layout: {a: col}", ["layout: ", "unknown key 'a'"]),
        ("moe_gemm", "bf16", "shapes: [{tokens: 1, experts: 5000, k: 8, n: 8}]", ["shapes: ", "4,095"]),
        ("moe_gemm", "bf16", "epilogue: acc * e", ["epilogue: ", "reserved"]),
    ],
)
def test_an_impossible_kernel_is_refused_with_its_place(refusal, op, dtype, line, facts):
    message = refusal(kernel(line, dtype=dtype).replace("op: gemm", f"op: {op}"))
    assert message.startswith("tiles.yaml:5: kernel 'k': ")
    assert [fact for fact in facts if fact not in message] == []


def test_the_reference_gives_each_row_its_own_group():
    random = numpy.random.default_rng(0)
    x, w, scale, bias = (random.standard_normal(shape) for shape in ((5, 8), (3, 8, 4), (3,), (3, 4)))
    groups, formula = numpy.array([2, 0, -1, 2, 1]), epilogue.parse("acc * s[e] + b[e, n]", GROUPED)
    operands = {"s": scale, "b": bias}
    got = reference.grouped(x, w.__getitem__, groups, (5, 4), formula, operands, "fp32", Format.of("bf16", "bf16"))
    expected = [(row @ w[e] * scale[e] + bias[e]) * (e >= 0) for row, e in zip(x, groups, strict=True)]
    numpy.testing.assert_allclose(got.value, expected, atol=1e-12)


@pytest.mark.parametrize("k", [64, 4096])
def test_the_tolerance_of_fp32_passes_sgemm_and_fails_tf32(k):
    a, b = (numpy.random.default_rng(seed).standard_normal((k, 32), numpy.float32) for seed in (0, 1))
    truncated = [(x.view(numpy.int32) & -0x2000).view(numpy.float32) for x in (a, b)]

    def ratio(x, y, precision):
        form = Format.of("fp32", "fp32", precision)
        expected = reference.gemm(a.T.astype(float), b.astype(float), epilogue.parse(None), {}, "fp32", form)
        return reference.worst((x.T @ y).astype(float), expected, "fp32").ratio

    assert ratio(a, b, "full") < 1 < ratio(*truncated, "full")
    assert ratio(*truncated, "tf32") < 1
