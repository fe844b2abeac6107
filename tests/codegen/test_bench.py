import json

import pytest

import codegen
from codegen.bench import plot, report
from codegen.commands.bench import OWN_MODULES, SUITES, suites
from codegen.ops.conv2d.calls import each

from ..support.fake_gpu import Array

MACHINE = {"gpu": "Some GPU"}


def test_the_command_offers_every_suite_that_the_files_hold():
    assert [*suites(), *OWN_MODULES] == SUITES


def test_the_sweep_is_seeded_and_within_its_range():
    shapes = [(x.m, x.n, x.k) for x in suites()["sweep"]]
    assert shapes == [(x.m, x.n, x.k) for x in suites()["sweep"]]
    assert len(set(shapes)) == 200
    assert set(shapes).isdisjoint((x.m, x.n, x.k) for x in suites(seed=1)["sweep"])
    assert all(128 <= size <= 8192 and size % 8 == 0 for shape in shapes for size in shape)


def test_dense_has_both_types_in_all_four_layouts():
    cubes = {(x.dtype, x.layout) for x in suites()["dense"] if x.m == x.n == x.k == 4096}
    assert len(cubes) == 8


def test_layers_has_what_the_models_papers_describe():
    titles = [x.title for x in suites()["layers"]]
    assert len(set(titles)) == len(titles)
    assert {
        "ResNeXt-50: 64x56x56x128 to 128 3x3 32 groups bf16",
        "ConvNeXt-T: 64x14x14x384 to 384 7x7 384 groups bf16",
        "ViT-B/16: batch=64,heads=12,queries=197,keys=197 d64 bf16",
        "Whisper-large-v3: 8x1x3000x1280 to 1280 1x3 stride 2 bf16",
        "Llama-3-8B: 32x14336x4096 bf16",
        "Qwen2.5-7B: heads=28,group=7,queries=512,keys=512 d128 bf16 causal",
    } <= {*titles}


@pytest.mark.slow
def test_the_jit_has_a_kernel_for_every_layer(fake_gpu):
    jit = codegen.jit()
    for x in suites()["layers"]:
        if x.KIND == "gemm":
            planned = jit.plan("gemm", Array(x.m, x.k), Array(x.n, x.k).T)
        elif x.KIND == "attention":
            k = Array(x.batch, x.heads // x.group, x.keys, x.head_dim)
            planned = jit.plan("attention", Array(x.batch, x.heads, x.queries, x.head_dim), k, k, causal=x.causal)
        else:
            image, w = (
                Array(x.batch, x.height, x.width, x.channels),
                Array(x.filters, x.channels // x.groups, *each(x.size)),
            )
            planned = jit.plan("conv2d", image, jit.pack_filter(w), stride=x.stride, padding=x.padding, groups=x.groups)
        assert planned.estimated_us > 0, x.title


def test_a_ratio_is_our_speed_over_the_peers(tmp_path):
    results = [
        report.Result("s", "w", "k", us, "peer", 8.0, others_us={"data_parallel": 2 * us}) for us in (2.0, 16.0) * 20
    ]
    assert report.summary(results) == (
        "geometric mean 1.414, lowest 0.500, 50.0% above 0.85, 50.0% at 0.97 or more;"
        " over data_parallel 2.000, from 2.00 to 2.00"
    )
    report.write_json(tmp_path / "it.json", MACHINE, results)
    assert json.loads((tmp_path / "it.json").read_text())["results"][0]["ratio"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("panels", "count", "label"), [(1, 2, "workload 1"), (1, 40, "the peer's time"), (4, 2, "Each dot is a workload")]
)
def test_the_plot_suits_the_number_of_results(tmp_path, panels, count, label):
    results = [
        report.Result(f"suite {suite}", f"workload {index}", "k", 1.0 + index, "peer", 2.0)
        for suite in range(panels)
        for index in range(count)
    ]
    plot.write_plot(tmp_path / "it.svg", MACHINE, results)
    assert label in (tmp_path / "it.svg").read_text()
