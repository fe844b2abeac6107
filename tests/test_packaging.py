"""What importing costs, and that the packages work away from the checkout."""

import ast
import os
import shutil
import zipfile

import pytest

from .support.helpers import ROOT, design, library_of, run_python

LITTER = shutil.ignore_patterns("__pycache__")
# Runs in a child. A library that has been loaded shows in the process's map of memory.
REPORT = """
import sys
maps = open("/proc/self/maps").read()
print(*{name.split(".")[0] for name in sys.modules}, *(x for x in ("libcuda.so", "libnvrtc.so") if x in maps))
"""


@pytest.mark.parametrize("module", ["runtime", "codegen", "codegen.cli"])
def test_importing_brings_in_no_framework_and_starts_no_cuda(module):
    forbid = "from cuda.bindings import driver\ndriver.cuInit = driver.cuDriverGetVersion = None\n"
    loaded = set(run_python(f"{forbid}import {module}\n{REPORT}").split())
    assert "runtime" in loaded
    assert loaded & {"torch", "cupy", "jax", "matplotlib", "libcuda.so", "libnvrtc.so"} == set()


def test_the_runtime_launches_under_another_name_with_none_of_the_generator(tmp_path):
    library_of(tmp_path / "bundle", design("linear"))
    shutil.copytree(ROOT / "runtime", tmp_path / "service" / "kernels", ignore=LITTER)
    fake = (ROOT / "tests/support/fake_gpu.py").read_text().replace("from runtime", "from service.kernels")
    (tmp_path / "fake_gpu.py").write_text(fake)
    source = """
        import pathlib, sys
        import pytest
        sys.modules.update(dict.fromkeys(["runtime", "codegen", "jinja2", "ruamel", "yaml", "pydantic", "typer"]))
        from service import kernels
        from fake_gpu import Array, FakeGpu
        gpu = FakeGpu(pytest.MonkeyPatch())
        print(kernels.load("bundle").gemm(Array(16, 64), Array(32, 64).T).shape, gpu.launches[-1]["kernel"])
    """
    assert run_python(source, cwd=tmp_path) == "(16, 32) linear"


def test_no_file_of_the_runtime_imports_itself_by_name_or_the_generator():
    """This covers the imports inside functions, and the adapters of frameworks that are not installed."""
    imported = set()
    for file in (ROOT / "runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert "cuda" in imported
    assert imported & {"runtime", "codegen", "jinja2", "ruamel", "yaml", "pydantic", "typer", "rich"} == set()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel, built offline from a copy of the sources and unpacked."""
    pytest.importorskip("setuptools", minversion="77", reason=".ci/run builds a wheel in isolation")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in ("codegen", "runtime", "templates"):
        shutil.copytree(ROOT / folder, source / folder, ignore=LITTER)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


@pytest.mark.parametrize(
    ("folder", "package"), [("codegen", "codegen"), ("runtime", "runtime"), ("templates", "codegen/templates")]
)
def test_the_wheel_holds_every_file(installed, folder, package):
    files = [x.relative_to(ROOT / folder) for x in (ROOT / folder).rglob("*") if x.is_file() and x.suffix != ".pyc"]
    assert [str(file) for file in files if not (installed / package / file).is_file()] == []


def test_the_wheel_emits_outside_the_checkout(installed, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(installed)}
    where = run_python("from codegen.render import TEMPLATES; print(TEMPLATES)", cwd=tmp_path, env=environment)
    assert where == str(installed / "codegen" / "templates")
    for command in ("init", "emit"):
        run_python("from codegen.cli import main; main()", command, cwd=tmp_path, env=environment)
    assert "gemm_linear_gelu(" in (tmp_path / "generated/linear_gelu.cu").read_text()
    assert (tmp_path / "generated/include/codegen/sm90/skeleton.cuh").is_file()
