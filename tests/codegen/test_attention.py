"""Attention's keys and rules, and its float64 reference."""

import json
import math

import ml_dtypes
import numpy
import pytest

from runtime import epilogue
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE

from ..support import reference


def kernel(*lines, head_dim=128):
    """Its further keys start on line 6."""
    return "\n    ".join(["kernels:\n  - name: k", "op: fmha", "dtype: half", f"head_dim: {head_dim}", *lines]) + "\n"


@pytest.mark.parametrize(
    ("line", "facts"),
    [
        ("tile: [100, 128]", ["tile: ", "multiple of 64", "[128, 128]"]),
        ("tile: [128, 100]", ["tile: ", "multiple of 16", "[128, 96]"]),
        ("tile: [128, 256]", ["tile: ", "registers", "limit is 232", "[128, 176]"]),
        ("tile: 128x128x64", ["tile: ", "expected 2 numbers"]),
        ("warps: [4, 2]", ["warps: ", "1 along the keys", "[4, 1]"]),
        ("stages: 17", ["stages: ", "2 to 16"]),
        ("head_dim_v: 100", ["head_dim_v: ", "multiple of 8"]),
        ("causal: topleft", ["causal: ", "Did you mean 'top_left'?"]),
        ("score: s + x[n]", ["score: ", "x[b, i, j]"]),
        ("operands: {x: fp32}", ["operands: ", "not an array of the score"]),
        ("epilogue: relu(acc)", ["epilogue: unknown key"]),
        ("shapes: [{heads: 3, group: 2, queries: 1, keys: 1}]", ["shapes: ", "3 heads"]),
    ],
)
def test_an_impossible_kernel_is_refused_with_its_place_and_numbers(refusal, line, facts):
    message = refusal(kernel(line))
    assert message.startswith("tiles.yaml:6: kernel 'k': ")
    assert [fact for fact in facts if fact not in message] == []


def test_every_head_size_has_a_default_tile(load):
    sizes = [*range(8, 257, 8)]
    text = kernel("score: s + x[h] + y[i, j]", f"sweep: {{head_dim: {sizes}, head_dim_v: {sizes}}}")
    assert len(load(text).designs) == 32 * 32


def test_a_sweep_names_its_members_by_their_values(load):
    config = load(kernel("sweep: {tile: [[128, 176]], causal: [false, true, top_left]}"))
    assert [x.kernel.name for x in config.designs] == [f"k_128x176_{x}" for x in ("nocausal", "causal", "top_left")]


def test_explain_shows_the_cut_of_the_last_wave(command, here):
    (here / "tiles.yaml").write_text(kernel())
    shape = "batch=2,heads=8,queries=3328,keys=4096"
    (found,) = json.loads(command("explain", "--shape", shape, "--json").out)["kernels"]
    assert (found["schedule"]["tiles"], found["schedule"]["whole_tiles"]) == (416, 396)
    assert "the last 20, into" in command("explain", "--shape", shape).out
    assert [command("explain", "--shape", x).status for x in ("64x64x64", "heads=8,keys=1")] == [2, 2]


def test_the_reference_agrees_with_a_plain_loop_and_notices_one_lost_key():
    random = numpy.random.default_rng(0)
    q, k, v, slope = (random.standard_normal(x) for x in ((2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 16), (4,)))
    lengths, score = [9, 3], epilogue.parse("s + slope[h] * (j - i)", SCORE)

    def loop(before):
        out, lse = numpy.zeros((2, 4, 5, 16)), numpy.full((2, 4, 5), -math.inf)
        for b, h, i in numpy.ndindex(2, 4, 5):
            if keys := [j for j in range(lengths[b]) if 0 <= i + lengths[b] - 5 - j <= before]:
                weights = [math.exp(q[b, h, i] @ k[b, h // 2, j] / 8**0.5 + slope[h] * (j - i)) for j in keys]
                out[b, h, i], lse[b, h, i] = weights @ v[b, h // 2, keys] / sum(weights), math.log(sum(weights))
        return out.astype(ml_dtypes.bfloat16), lse.astype("float32")

    problem = reference.Attention(q, k, v, "bf16", window_of(True, 4), None, score, {"slope": slope}, lengths)
    assert problem.worst(*loop(4))[0].ratio <= 1
    assert problem.worst(loop(3)[0])[0].ratio > 10
