"""Convolution's keys and rules, and its float64 reference."""

import json

import numpy
import pytest

from runtime import epilogue
from runtime.ops.conv2d.infer import Axis

from ..support import reference
from .configs import kernel

PATCH = "patch: {size: 3, channels: 4}"


def conv(*lines):
    return kernel(*lines).replace("op: gemm", "op: conv2d")


@pytest.mark.parametrize(
    ("lines", "facts"),
    [
        (["tile: 128x128x32"], ["tile: ", "its K is 64", "[128, 128, 64]"]),
        (["tile: 384x64x64"], ["tile: ", "at most 256"]),
        (["shapes: [{height: 1, width: 1, channels: 8, filters: 8, size: 1}]", "depthwise: true"], ["as many groups"]),
        (["layout: {b: row}"], ["layout: unknown key"]),
        (["depthwise: true", "tile: 128x128x64"], ["depthwise: ", "no tile"]),
        (["epilogue: gate * up", "depthwise: true"], ["epilogue: ", "no 'gate'"]),
        (["tile: 128x32x64", PATCH], ["tile: ", "its K is 16", "[128, 32, 16]"]),
        (["tile: 256x64x16", "patch: {size: 3, channels: 8, stride: 2}"], ["tile: ", "shared memory", "nearest"]),
        (["patch: {size: 7, channels: 32}"], ["patch: ", "196 registers of weights"]),
        (["patch: {size: 3, channels: 8, dilation: 2000000000}"], ["patch: ", "shared memory"]),
        (["patch: {size: 3, channels: 64}"], ["at most 32"]),
        ([PATCH, "stages: 3"], ["patch: ", "no stages"]),
        (["epilogue: 'y[n] = sum(acc)'", PATCH], ["epilogue: ", "one fp16, bf16 or fp32 value"]),
        (["shapes: [{height: 9, width: 9, channels: 8, filters: 8, size: 5, groups: 2}]", PATCH], ["only 3x3"]),
        (["stages: 0"], ["stages: ", "pointwise"]),
        (["cluster_k: 2"], ["cluster_k: ", "pointwise"]),
        (["depthwise: true", "pointwise: true"], ["depthwise: ", "no pointwise"]),
        (["patch: {size: 3, channels: 8, images: 3}"], ["1 or 2 images"]),
        (["shapes: [{height: 9, width: 9, channels: 8, filters: 8, size: 3}]", "pointwise: true"], ["only 1x1"]),
        (["epilogue: acc * groups"], ["epilogue: ", "reserved"]),
        (["shapes: [{height: 1, width: 1, channels: 3, filters: 4, size: 1, groups: 2}]"], ["shapes: ", "2 groups"]),
    ],
)
def test_an_impossible_kernel_is_refused_with_its_place(refusal, lines, facts):
    message = refusal(conv(*lines))
    assert message.startswith("tiles.yaml:5: kernel 'k': ")
    assert [fact for fact in facts if fact not in message] == []


def test_explain_shows_the_implied_product(command, here):
    (here / "tiles.yaml").write_text(conv("sweep: {depthwise: [false, true]}"))
    shape = "batch=2,height=9,width=9,channels=3,filters=64,size=7,stride=2"
    (general,) = json.loads(command("explain", "--shape", shape, "--json").out)["kernels"]
    assert general["schedule"]["shape"] == {"m": 50, "n": 64, "k": 196, "batch": 1}
    assert "also needs size" in command("explain", "--shape", shape.replace("size=7,", "")).err
    assert "k_depthwise: bf16" in command("explain").out


@pytest.mark.parametrize(("channels", "filters"), [(1, 32), (4, 32), (24, 24), (20, 40), (32, 32)])
def test_a_patch_kernels_default_tile_holds_whole_groups(command, here, channels, filters):
    (here / "tiles.yaml").write_text(conv(f"patch: {{size: 3x5, channels: {channels}}}"))
    text = command("explain").out
    assert "3x5 filters at stride 1" in text
    assert f"8 lines of 16 pixels, by {filters} filters" in text


def test_the_reference_agrees_with_a_plain_loop():
    random = numpy.random.default_rng(0)
    x, w, bias = (random.standard_normal(shape) for shape in ((2, 7, 9, 4), (6, 3, 2, 2), (6,)))
    expected = numpy.zeros((2, 3, 9, 6)) + bias
    for n, p, q, k, r, s in numpy.ndindex(2, 3, 9, 6, 3, 2):
        if 0 <= (row := 2 * p + r - 1) < 7 and (column := q + 3 * s) < 9:
            expected[n, p, q, k] += x[n, row, column, k // 3 * 2 :][:2] @ w[k, r, s]
    axes = [Axis(7, 3, 2, 1, 1, 0), Axis(9, 2, 1, 3, 0, 3)]
    got = reference.conv2d(x, w, axes, 2, epilogue.parse("acc + bias[n]"), {"bias": bias}, "fp32")
    numpy.testing.assert_allclose(got.value, expected, atol=1e-12)
