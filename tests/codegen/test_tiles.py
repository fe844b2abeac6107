"""Tiles that are chosen for a kernel's shapes."""

import re

import pytest

import codegen
from runtime.ops.attention.spec import spec_of

from ..support.fake_gpu import Array
from ..support.helpers import library_of
from .configs import kernel

DECODING = "shapes: [{m: 16, n: 6144, k: 4096}]"
ROWS = (1, 16, 200, 1000, 4096)


def estimate(library, m, n=6144, k=4096, **options):
    return library.plan("gemm", Array(m, k), Array(n, k).T, **options).estimated_us


def test_with_no_tile_one_kernel_suits_its_shapes_and_still_serves_every_call(load, fake_gpu, tmp_path):
    (chosen,), (default,) = load(kernel(DECODING)).designs, load(kernel()).designs
    ours, usual = library_of(tmp_path / "chosen", chosen), library_of(tmp_path / "default", default)
    assert chosen.kernel.name == "k"
    assert estimate(ours, 16) <= 1.03 * estimate(codegen.jit(), 16) < 0.8 * estimate(usual, 16)
    (tiny,) = load(kernel("shapes: [{m: 1, n: 64, k: 64}]")).designs
    assert estimate(library_of(tmp_path / "tiny", tiny), 300, schedule="stream_k")


def test_auto_is_a_family_that_is_as_quick_as_the_jit_by_the_model(load, fake_gpu, tmp_path):
    designs = load(kernel("tile: auto", f"shapes: [{{m: {[*ROWS]}, n: 6144, k: 4096}}]")).designs
    library = library_of(tmp_path / "bundle", *designs)
    assert [*library] == ["k"]
    assert 2 <= len(designs) <= len(ROWS)
    assert max(estimate(library, m) / estimate(codegen.jit(), m) for m in ROWS) <= 1.03


def test_the_keys_that_a_config_gives_are_kept(load):
    for design in load(kernel("tile: Auto", "cluster: 1x2", "schedule: data_parallel", DECODING)).designs:
        assert (design.kernel.spec["cluster"], design.kernel.spec["schedule"]) == ((1, 2), "data_parallel")


@pytest.mark.parametrize(
    ("keys", "tallest"),
    [
        ("op: gemm, dtype: {a: bf16, b: int4}, shapes: [{m: 1, n: 4096, k: 4096}]", 16),
        ("op: gemm, dtype: {a: bf16, b: nvfp4}, shapes: [{m: 1, n: 4096, k: 4096}]", 16),
        ("op: gemm, dtype: e4m3, scales: {a: [1, 128], b: [128, 128]}, shapes: [{m: 8, n: 4096, k: 4096}]", 64),
        ("op: gemm, dtype: bf16, arch: sm_80, shapes: [{m: 8, n: 4096, k: 4096}]", 64),
        ("op: moe_gemm, dtype: bf16, shapes: [{tokens: 16, experts: 8, k: 1024, n: 1024}]", 64),
    ],
)
def test_few_rows_get_a_short_tile_in_every_format(load, keys, tallest):
    assert load(f"kernels: [{{name: k, {keys}}}]").designs[0].kernel.spec["tile"][0] <= tallest


def test_attention_chooses_too(load):
    text = (
        "kernels: [{name: k, op: attention, dtype: bf16, head_dim: 64, shapes: [{heads: 32, queries: %d, keys: 8192}]}]"
    )
    short, long = (spec_of(load(text % queries).designs[0].kernel).tile[0] for queries in (1, 8192))
    assert short < long


def test_auto_needs_shapes(refusal):
    assert "tiles.yaml:5: kernel 'k': tile: auto chooses tiles for a kernel's shapes" in refusal(kernel("tile: auto"))


def test_emit_says_when_a_given_tile_is_far_from_the_best(command, here):
    def said(*lines):
        (here / "tiles.yaml").write_text(kernel(*lines))
        return command("emit").err

    assert "tiles.yaml:5: kernel 'k': tile: the cost model expects" in said("tile: 128x256x64", DECODING)
    assert said("tile: 128x256x64", "shapes: [{m: 4096, n: 4096, k: 4096}]") == said(DECODING) == ""
    assert said("sweep: {tile: [128x256x64, 64x64x128]}", DECODING) == ""


@pytest.mark.parametrize(
    ("dtype", "tile", "shape"),
    [
        ("bf16", "128x256x64", (16, 6144, 4096)),
        ("bf16", "128x256x64", (1, 256, 256)),
        ("bf16", "16x64x128", (4096, 4096, 4096)),
        ("{a: bf16, b: int4}", "128x128x128", (1, 4096, 4096)),
    ],
)
def test_the_keys_that_emit_proposes_give_the_time_that_it_says(command, here, dtype, tile, shape):
    keys = f"name: k, op: gemm, dtype: {dtype}, " + "shapes: [{{m: {}, n: {}, k: {}}}]".format(*shape)
    (here / "tiles.yaml").write_text(f"kernels: [{{{keys}, tile: {tile}}}]")
    time, proposed = re.search(r"and (\S+) with \{(.*)\}", command("emit").err).groups()
    (here / "tiles.yaml").write_text(f"kernels: [{{{keys}, {proposed}}}]")
    assert command("emit").err == ""
    assert f"about {time} " in command("explain", "k", "--shape", "x".join(map(str, shape))).out


@pytest.mark.parametrize(("tile", "warps"), [("16x64x128", (1, 4)), ("8x128x64", (1, 8)), ("64x64x64", (4, 1))])
def test_a_tile_of_few_rows_exchanges_a_and_b(load, tile, warps):
    assert load(kernel(f"tile: {tile}")).designs[0].kernel.spec["warps"] == warps
