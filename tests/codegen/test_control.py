"""The keys that order and launch a kernel's tiles, and the commands that say where its time goes."""

import json
import os
import re
import sys

import pytest

from codegen.config import loader

from ..support.fake_gpu import Array
from ..support.helpers import library_of

CONFIG = """
kernels:
  - {name: plain, op: gemm, dtype: bf16, tile: 128x256x64}
  - {name: narrow, op: gemm, dtype: bf16, tile: 64x64x64, cluster: 1x1}
  - {name: small, op: gemm, dtype: bf16, stages: 0}
  - {name: fused, op: gemm, dtype: bf16, epilogue: "relu(acc + bias[n])"}
  - {name: old, op: gemm, dtype: bf16, arch: sm_80}
  - {name: swept, op: gemm, dtype: bf16, sweep: {swizzle: [2, 1000], programmatic_launch: [true, false]}}
"""
NCU = """#!{python}
import sys
options = dict(x.split("=", 1) for x in sys.argv if "=" in x)
assert options["--kernel-name"] == "gemm_plain" and "--only-launch" in sys.argv
rows = [f'"gemm_plain","{{x}}","{value}"' for x in options["--metrics"].split(",")]
rows = ["==PROF== hello", '"Kernel Name","Metric Name","Metric Value"', *rows]
open(options["--log-file"], "w").write("\\n".join(rows))
"""


@pytest.fixture
def config(here):
    (here / "tiles.yaml").write_text(CONFIG)
    return here / "tiles.yaml"


def test_the_swizzle_and_programmatic_launch_can_be_swept(config, fake_gpu, tmp_path):
    designs, found = [x for x in loader.load(config).designs if x.kernel.family == "swept"], set()
    library = library_of(tmp_path / "bundle", *designs)
    for design in designs:
        library[design.kernel.name](Array(8192, 64), Array(8192, 64).T)
        found.add((fake_gpu.launches[-1]["band"], fake_gpu.early))
    assert found == {(2, True), (2, False), (32, True), (32, False)}


@pytest.mark.parametrize(
    ("name", "shape", "limit"),
    [
        ("plain", "8192x8192x8192", "the tensor cores"),
        ("old", "8192x8192x8192", "the tensor cores"),
        ("narrow", "16x16384x16384", "memory"),
        ("small", "16x64x64", "starting the kernel"),
    ],
)
def test_explain_leads_with_the_expected_time_and_what_limits_it(command, config, name, shape, limit):
    _, expected, limited, *_ = command("explain", name, "--shape", shape).out.splitlines()
    schedule = json.loads(command("explain", name, "--shape", shape, "--json").out)["kernels"][0]["schedule"]
    m, n, k = map(int, shape.split("x"))
    assert schedule["tflops"] == pytest.approx(2e-6 * m * n * k / schedule["estimated_us"], rel=0.03, abs=0.06)
    assert max(schedule["demands_us"].values()) <= schedule["estimated_us"]
    assert f"about {schedule['estimated_us']:,} µs, {schedule['tflops']} TFLOP/s" in expected
    assert limited.split(maxsplit=1)[1].startswith(limit)


@pytest.mark.parametrize(("value", "status", "text"), [("200,000", 0, r"µs +200\.0 +\d"), ("n/a", 1, "==PROF== hello")])
def test_profile_reads_the_counters_that_ncu_logs(command, config, fake_gpu, monkeypatch, here, value, status, text):
    (here / "ncu").write_text(NCU.format(python=sys.executable, value=value))
    (here / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}{os.pathsep}{os.environ['PATH']}")
    result = command("profile", "plain", "--shape", "4096x4096x4096")
    assert result.status == status
    assert re.search(text, result.out + result.err)


def test_profile_launches_the_kernel_with_its_epilogue(command, config, fake_gpu, monkeypatch):
    def run(inputs, function):
        function(Array(64, 64), Array(64, 64).T, bias=Array(64))

    monkeypatch.setattr(
        "codegen.commands.profile.Inputs", type("Inputs", (), {"__init__": lambda *_: None, "run": run})
    )
    monkeypatch.setattr("runtime.core.driver.wait", lambda *_: None)
    assert command("profile", "fused", "--shape", "64x64x64", "--only-launch").status == 0
    assert len(fake_gpu.launches) == 3


def test_profile_says_what_it_lacks(command, config, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs Nsight Compute" in command("profile", "plain", "--shape", "64x64x64").err


@pytest.mark.gpu
def test_profile_can_launch_for_another_profiler(command, config):
    assert command("profile", "fused", "--shape", "512x512x512", "--only-launch").status == 0
