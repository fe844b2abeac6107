"""The scripts that fit the cost model."""

import subprocess
import sys

import pytest

from runtime.core.driver import Device
from runtime.product import correction, cost, model
from runtime.product.schedule import Problem, Tiling, count_tiles, data_parallel, divide
from tools import fit_cost_model

from .support.helpers import ROOT

H100 = Device(0, "H100", (9, 0), 132, 3.35e6)


def test_the_fit_finds_a_rate_that_has_changed():
    true = cost.PORTABLE_RATES._replace(spread=2 * cost.PORTABLE_RATES.spread)
    tiling = Tiling((64, 64, 64), (2, 2), (1, 1), 5, False, 1, "auto", skeleton="sm80", resident=2)
    shapes = []
    for problem in (Problem(m, n, k, 1, 2) for m in (16, 200) for n in (256, 1024) for k in (512, 2048, 8192)):
        timer = model.PortableModel(problem, tiling, H100, true)
        whole = data_parallel(count_tiles(problem, tiling), tiling, 264)
        schedules = [divide(whole, 264, x) for x in timer.strategies(whole, 264, ("auto", None))]
        shapes.append([fit_cost_model.Time(problem, tiling, x, timer.estimate(x)) for x in schedules])
    fitted = fit_cost_model.fit(shapes, H100, "sm80")
    assert fitted.spread == pytest.approx(true.spread, rel=0.15)
    assert fitted.memory_share == true.memory_share


@pytest.mark.parametrize(("bytes_per_us", "start"), [(3.35e6, cost.H100_RATES), (4.8e6, cost.RATES)])
def test_a_fit_of_one_rate_keeps_the_rest_of_that_cards(bytes_per_us, start):
    device, true = H100._replace(bytes_per_us=bytes_per_us), start._replace(l2_bytes=start.l2_bytes / 2)
    tiling, shapes = Tiling((128, 64, 64), (8, 1), (1, 1), 6, False, 1, "auto"), []
    for problem in (Problem(m, 4096, k, 1, 2) for m in (1024, 2048, 4096) for k in (512, 1024, 2048, 8192)):
        whole = data_parallel(count_tiles(problem, tiling), tiling, 132)
        us = model.Model(problem, tiling, device, true).estimate(whole)
        assert cost.model_of(problem, tiling, device).estimate(whole) < us
        shapes.append([fit_cost_model.Time(problem, tiling, whole, us)])
    fitted = fit_cost_model.fit(shapes, device, "sm90", ["l2_bytes"])
    assert fitted.l2_bytes == pytest.approx(true.l2_bytes, rel=0.25)
    assert fitted._replace(l2_bytes=start.l2_bytes) == start


@pytest.mark.parametrize(("end", "status"), [("time.sleep, -1", 1), ("signal.raise_signal, 9", -9)])
def test_a_timing_process_that_ends_early_leaves_none_waiting(end, status):
    pytest.importorskip("torch")
    source = (
        "import operator, signal, time; from functools import partial; from tools.time_schedules import together\n"
        f"together(operator.call, [partial(time.sleep, 600), partial({end})])"
    )
    result = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert f"A timing process ended with status {status}." in result.stderr


@pytest.mark.gpu
def test_measured_times_can_be_fitted(tmp_path, portable_arch):
    times = tmp_path / "times.jsonl"
    measure = [sys.executable, ROOT / "tools/time_schedules.py", times, "--arch", portable_arch, "--shapes", "4"]
    measure += ["--processes", "2"]
    subprocess.run(measure, check=True)
    output = subprocess.check_output([sys.executable, ROOT / "tools/fit_cost_model.py", times], text=True)
    assert len(fit_cost_model.read(times)[1]) == 4
    assert output.splitlines()[-1].startswith("The fitted rates")


def test_the_correction_learns_what_the_model_misses(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "tools")
    from tools import fit_correction

    def times(m, n, k):
        for tiling in (Tiling((128, x, 64), (8, 1), (y, 1), 6, False, 1, "auto") for x in (64, 128) for y in (1, 2)):
            problem = Problem(m, n, k, 1, 2)
            whole = data_parallel(count_tiles(problem, tiling), tiling, 132 // tiling.blocks)
            us = cost.model_of(problem, tiling, H100).estimate(whole) * (1.2 if tiling.blocks > 1 else 1)
            yield fit_cost_model.Time(problem, tiling, whole, us)

    shapes = [[*times(m, n, k)] for m in (256, 512, 1024) for n in (256, 1024) for k in (128, 512)]
    network = correction.Network.read(fit_correction.fit(shapes, H100, steps=3000))
    factors = [network.factor(fit_correction.features(x, H100)) for x in times(640, 512, 256)]
    assert factors == pytest.approx([1, 1.2**correction.SHORT_TRUST] * 2, abs=0.03)
