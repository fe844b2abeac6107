"""Impossible kernels, sweeps, and what each key does to the source."""

import re

import pytest

from codegen.render import render

from .configs import kernel

BIG = "tile: 128x256x64"


def names(config):
    return [design.kernel.name for design in config.designs]


@pytest.mark.parametrize(
    ("lines", "key", "facts"),
    [
        (["stages: 5", BIG], "stages", [f"{5 * (128 + 256) * 64 * 2:,} bytes", "232,448", "Use 4, or 'auto'."]),
        (["stages: 1"], "stages", ["at least 2"]),
        (["tile: [100, 256, 64]"], "tile", ["100", "multiple of 64", "[128, 256, 64]"]),
        (["tile: [128, 100, 64]"], "tile", ["100", "multiple of 8", "[128, 104, 64]"]),
        (["tile: [128, 256, 40]"], "tile", ["40", "multiple of 16"]),
        (["tile: 128x256x256"], "tile", [f"{2 * (128 + 256) * 256 * 2:,} bytes", "232,448"]),
        (["tile: 128x256x256", "stages: 1"], "tile", ["232,448"]),
        (["tile: 256x256x64"], "tile", [f"{256 * 256 // 256} registers", "limit is 232"]),
        (["tile: 128x72x64", "epilogue: silu(gate) * up"], "tile", ["72", "multiple of 16", "gate"]),
        (["cluster: 4x4"], "cluster", ["16 blocks", "allows 8"]),
        (["cluster: 2x2", "cluster_k: 4"], "cluster", ["2x2x4", "16 blocks"]),
        (["cluster_k: 2", "arch: sm_80"], "cluster_k", ["no clusters"]),
        (["pingpong: true", "cluster_k: 2"], "pingpong", ["one team"]),
        (["tile: 16x8x48", "stages: 0"], "tile", ["48", "multiple of 32", "[16, 8, 64]"]),
        (["warps: 3x1", "stages: 0"], "warps", ["must divide 8"]),
        (["schedule: stream_k", "stages: 0"], "schedule", ["data_parallel"]),
        (["layout: {b: row}", "stages: 0"], "layout", ["reads any"]),
        (["warps: [6, 1]"], "warps", ["6 warps", "warpgroups of 4", "[8, 1]"]),
        (["warps: [8, 1]", "tile: 64x256x64"], "warps", ["128 rows", "tile M is 64", "[4, 1]"]),
        (["operands: {bais: fp32}", "epilogue: acc + bias[n]"], "operands", ["Did you mean 'bias'?"]),
    ],
)
def test_an_impossible_kernel_is_refused_with_its_place_and_numbers(refusal, lines, key, facts):
    message = refusal(kernel(*lines, name="big"))
    assert message.startswith(f"tiles.yaml:5: kernel 'big': {key}: ")
    assert [fact for fact in facts if fact not in message] == []


@pytest.mark.parametrize(
    "lines",
    [
        ["stages: 9", BIG],
        ["tile: 100x100x100"],
        ["tile: 512x512x64", "epilogue: acc + c[m, n]"],
        [BIG, "pingpong: true"],
        [BIG, "warps: 4x1"],
        ["warps: 16x2"],
        ["cluster: 16x1"],
    ],
)
def test_the_advice_in_a_refusal_works(load, refusal, lines):
    key = lines[0].split(":")[0]
    advice = re.search(r"(?:nearest that works is|Use) (\[.*\]|\d+)", refusal(kernel(*lines)))[1]
    assert names(load(kernel(f"{key}: {advice}", *lines[1:]))) == ["k"]


def test_inputs_of_two_types_are_refused(refusal):
    assert refusal(kernel(dtype="{a: fp16, b: bf16}")).startswith("tiles.yaml:4: kernel 'k': dtype: ")


def test_a_merged_value_is_refused_on_the_line_where_it_is_written(refusal):
    assert refusal("x-base: &base\n  cluster: 4x4\n" + kernel("<<: *base")).startswith("tiles.yaml:2: kernel 'k'")


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("tile", "128x64x32", "TileShape = Shape<_128, _64, _32>"),
        ("tile", "128x136x64", "GMMA::MMA_64x136x16"),
        ("warps", "4x2", "WarpLayout = Layout<Shape<_4, _2>>"),
        ("cluster", "1x2", "ClusterShape = Shape<_1, _2, _1>"),
        ("stages", "3", "kStages = 3"),
    ],
)
def test_each_key_changes_the_code(load, key, value, code):
    def source(**changes):
        keys = {"tile": "128x128x64", "warps": "8x1", "cluster": "2x1", "stages": "4"} | changes
        return render(load(kernel(*map(": ".join, keys.items()))).designs[0]).source.decode()

    assert code not in source()
    assert code in source(**{key: value})


def test_a_sweep_is_a_family_whose_members_are_named_by_their_values(load):
    config = load(kernel("sweep: {tile: [128x128x64, [128, 64, 32]], stages: [2, 3]}"))
    assert {
        x.kernel.name: (x.kernel.family, x.kernel.spec["tile"], x.kernel.spec["stages"]) for x in config.designs
    } == {
        "k_128x128x64_stages2": ("k", (128, 128, 64), 2),
        "k_128x128x64_stages3": ("k", (128, 128, 64), 3),
        "k_128x64x32_stages2": ("k", (128, 64, 32), 2),
        "k_128x64x32_stages3": ("k", (128, 64, 32), 3),
    }


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("pingpong: [false, true]", ["k_nopingpong", "k_pingpong"]),
        ("dtype: [half, {a: bf16, b: bf16, out: fp32}]", ["k_fp16", "k_abf16_bbf16_outfp32"]),
        ("layout: [{b: col, a: row}, {b: row}]", ["k_arow_bcol", "k_brow"]),
        ("cluster: [1x1, 2x1], warps: [8x1]", ["k_warps8x1_cluster1x1", "k_warps8x1_cluster2x1"]),
        ("warps: [8x1], cluster: [1x1, 2x1]", ["k_warps8x1_cluster1x1", "k_warps8x1_cluster2x1"]),
        ("tile: [64x64x64, [64, 64, 64]]", ["k_64x64x64"]),
    ],
)
def test_a_members_name_depends_on_its_values_and_not_their_spelling(load, sweep, expected):
    assert names(load(kernel(f"sweep: {{{sweep}}}"))) == expected


def test_a_swept_dtype_need_not_also_be_given(load):
    assert names(load("kernels: [{name: k, op: gemm, sweep: {dtype: [fp16, bf16]}}]")) == ["k_fp16", "k_bf16"]


def test_illegal_members_are_skipped_with_the_reason(command, here):
    (here / "tiles.yaml").write_text(kernel(BIG, "sweep: {stages: [4, 5]}"))
    status, out, err = command("emit")
    assert (status, out) == (0, "Wrote 1 kernel to generated, and skipped 1.\n")
    assert re.fullmatch(r"tiles.yaml:6: sweep: skipped 'k_stages5': stages: .*245,760.*232,448\.\n", err)
    assert [file.name for file in here.glob("generated/k*")] == ["k_stages4.cu"]


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        (["  stages: [50, 60]"], 6, "no combination is legal"),
        (["  tiel: [64x64x64]"], 6, "Did you mean 'tile'?"),
        (["  stages: 3"], 6, "expected a list"),
        (["  stages: []"], 6, "expected a list"),
        (["  tile:", "  - 64x64x64", "  - big"], 8, "sweep.tile: expected 3 numbers"),
    ],
)
def test_a_malformed_sweep_is_refused_with_its_line(refusal, lines, line, cause):
    message = refusal(kernel("sweep:", *lines))
    assert message.startswith(f"tiles.yaml:{line}: ")
    assert cause in message


@pytest.mark.parametrize("name", ["k", "k_stages2"])
def test_a_family_and_its_members_hold_their_names(refusal, name):
    text = kernel("sweep: {stages: [2, 3]}") + f"  - {{name: {name}, op: gemm, dtype: bf16}}"
    assert f"'{name}' is already a kernel's name, on line 2" in refusal(text)
