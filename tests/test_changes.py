"""`--gpu-record`, on a made-up suite whose "GPU" tests launch through the faked driver."""

import json
import shutil
import subprocess
import sys

from .support.helpers import ROOT

SUITE = """
import pytest
import codegen
from .support.fake_gpu import Array, FakeGpu

pytestmark = pytest.mark.gpu


def test_gemm(monkeypatch):
    FakeGpu(monkeypatch)
    codegen.jit().gemm(Array(64, 64), Array(64, 64).T)


def test_attention(monkeypatch):
    FakeGpu(monkeypatch)
    codegen.jit().attention(*[Array(1, 1, 64, 64)] * 3)


def test_fails():
    assert not pytestmark
"""
# A file, and the tests that a change to it must run again.
CHANGES = {
    "README.md": set(),
    "templates/include/codegen/attention/softmax.cuh": {"test_attention"},
    "runtime/ops/gemm/bind.py": {"test_gemm"},
    "runtime/core/launch.py": {"test_gemm", "test_attention"},
}


def test_only_what_failed_or_what_a_change_can_reach_is_run_again(tmp_path):
    for folder in ("codegen", "runtime", "templates", "tests/support"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("build"))
    for file in ("cutlass_codegen", "pyproject.toml", "README.md", "tests/__init__.py"):
        shutil.copy(ROOT / file, tmp_path / file, follow_symlinks=False)
    (tmp_path / "tests/conftest.py").write_text('pytest_plugins = ["tests.support.changes"]')
    (tmp_path / "tests/test_it.py").write_text(SUITE)

    def passed():
        command = [sys.executable, "-m", "pytest", "-rA", "--gpu-record=record.json"]
        lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
        assert any(line.startswith("FAILED tests/test_it.py::test_fails") for line in lines)
        return {line.rpartition("::")[2] for line in lines if line.startswith("PASSED")}

    assert passed() == {"test_gemm", "test_attention"}
    assert all(entry["kernels"] for entry in json.loads((tmp_path / "record.json").read_text()).values())
    for file, affected in CHANGES.items():
        with (tmp_path / file).open("a") as changed:
            changed.write("\n")
        assert passed() == affected, file
