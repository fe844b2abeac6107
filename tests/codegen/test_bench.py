import json

import pytest

from codegen.bench import plot, report
from codegen.commands.bench import suites

MACHINE = {"gpu": "Some GPU"}


def test_the_sweep_is_seeded_and_within_its_range():
    shapes = [(x.m, x.n, x.k) for x in suites()["sweep"]]
    assert shapes == [(x.m, x.n, x.k) for x in suites()["sweep"]]
    assert len(set(shapes)) == 200
    assert all(128 <= size <= 8192 and size % 8 == 0 for shape in shapes for size in shape)


def test_dense_has_both_types_in_all_four_layouts():
    cubes = {(x.dtype, x.layout) for x in suites()["dense"] if x.m == x.n == x.k == 4096}
    assert len(cubes) == 8


def test_a_ratio_is_our_speed_over_the_peers(tmp_path):
    results = [
        report.Result("s", "w", "k", us, "peer", 8.0, others_us={"data_parallel": 2 * us}) for us in (2.0, 16.0) * 20
    ]
    assert report.summary(results) == (
        "geometric mean 1.414, lowest 0.500, 50.0% above 0.85; over data_parallel 2.000, from 2.00 to 2.00"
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
