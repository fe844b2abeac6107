"""What importing costs, and that the packages work away from the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import typer

from codegen import cli

from .support.helpers import ROOT, design, library_of, run_python

LITTER = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
GENERATOR_NEEDS = ("jinja2", "ruamel", "yaml", "pydantic", "typer", "rich", "scipy")
# Runs in a child. A library that has been loaded shows in the process's map of memory.
REPORT = """
import sys
maps = open("/proc/self/maps").read()
print(*{name.split(".")[0] for name in sys.modules}, *(x for x in ("libcuda.so", "libnvrtc.so") if x in maps))
"""


@pytest.mark.parametrize("module", ["runtime", "codegen", "codegen.cli; codegen.cli.application()"])
def test_importing_brings_in_no_framework_and_starts_no_cuda(module):
    forbid = "from cuda.bindings import driver\ndriver.cuInit = driver.cuDriverGetVersion = None\n"
    loaded = set(run_python(f"{forbid}import {module}\n{REPORT}").split())
    assert "cutlass_codegen" in loaded
    assert loaded & {"torch", "cupy", "jax", "matplotlib", "ml_dtypes", "libcuda.so", "libnvrtc.so"} == set()


def test_each_command_loads_alone_and_build_loads_none_of_the_generator():
    for name in typer.main.get_command(cli.application()).commands:
        loaded = run_python(f"from codegen import cli\ncli.application({name!r})\n{REPORT}").split()
        assert name != "build" or {*loaded}.isdisjoint({"jinja2", "numpy", "ruamel"})


def test_the_runtime_launches_under_another_name_with_none_of_the_generator(tmp_path):
    library_of(tmp_path / "bundle", design("linear"))
    shutil.copytree(ROOT / "runtime", tmp_path / "service" / "kernels", ignore=LITTER)
    fake = (ROOT / "tests/support/fake_gpu.py").read_text().replace("from runtime", "from service.kernels")
    (tmp_path / "fake_gpu.py").write_text(fake)
    source = """
        import pathlib, sys
        import pytest
        sys.modules.update(dict.fromkeys(["runtime", "codegen", "cutlass_codegen", "jinja2", "ruamel", "pydantic"]))
        from service import kernels
        from fake_gpu import Array, FakeGpu
        gpu = FakeGpu(pytest.MonkeyPatch())
        print(kernels.load("bundle").gemm(Array(16, 64), Array(32, 64).T).shape, gpu.launches[-1]["kernel"])
    """
    assert run_python(source, cwd=tmp_path) == "(16, 32) linear"


def test_no_file_of_the_runtime_imports_itself_by_name_or_the_generator():
    """This covers the imports inside functions, and the adapters of frameworks that are not installed."""
    imported = set()
    for file in {*(ROOT / "runtime").rglob("*.py")} - {*(ROOT / "runtime").glob("alias/*")}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert "cuda" in imported
    assert imported & {"runtime", "codegen", "cutlass_codegen", *GENERATOR_NEEDS} == set()


def test_the_core_imports_nothing_else_of_ours_and_can_be_read_in_a_sitting():
    sources = [file.read_text() for file in (ROOT / "runtime/core").glob("*.py")]
    imports = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    assert max(node.level for node in imports) == 1
    assert sum(source.count("\n") for source in sources) <= 1100


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The full wheel and the service's, built offline from a copy of the sources and unpacked."""
    pytest.importorskip("setuptools", minversion="77", reason=".ci/run builds the wheels in isolation")
    source, unpacked = tmp_path_factory.mktemp("source"), {}
    for folder in ("codegen", "runtime", "templates"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=LITTER)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    for name, project in (("service", source / "runtime"), ("full", source)):
        build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
        run_python(build, cwd=project, env=os.environ | {"PYTHONSAFEPATH": "1"})
        with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as archive:
            archive.extractall(unpacked.setdefault(name, tmp_path_factory.mktemp(name)))
    return unpacked


def files_in(folder):
    found = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return {x for x in found if not any(part == "__pycache__" or "-info" in part for part in x.parts)}


def test_the_wheels_hold_every_file_and_no_other(sites):
    def installed(folder, package, alias):
        own = files_in(ROOT / folder) - {Path("LICENSE"), Path("pyproject.toml")}
        return {
            Path(alias, *x.parts[1:]) if x.parts[0] == "alias" else package / x for x in own if x.parts[0] != "build"
        }

    service = installed("runtime", Path("cutlass_codegen/runtime"), "runtime")
    generator = installed("codegen", Path("cutlass_codegen"), "codegen")
    assert files_in(sites["service"]) == service
    assert files_in(sites["full"]) == service | generator | installed(
        "templates", Path("cutlass_codegen/templates"), ""
    )


def test_the_service_distribution_is_the_full_one_less_the_compiler():
    full, service = (tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in (ROOT, ROOT / "runtime"))
    assert (service["name"], service["version"]) == ("cutlass-codegen-runtime", full["version"])
    assert {*service["dependencies"]} < {*full["dependencies"]}
    assert not re.search("nvidia|jinja|pydantic|scipy", " ".join(service["dependencies"]))
    assert (ROOT / "runtime/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_the_wheel_emits_outside_the_checkout(sites, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(sites["full"])}
    where = run_python("from codegen.render import TEMPLATES; print(TEMPLATES)", cwd=tmp_path, env=environment)
    assert where == str(sites["full"] / "cutlass_codegen/templates")
    for package, command in (("codegen", "init"), ("cutlass_codegen", "emit")):
        subprocess.run([sys.executable, "-m", package, command], cwd=tmp_path, env=environment, check=True)
    assert "gemm_linear_gelu(" in (tmp_path / "generated/linear_gelu.cu").read_text()
    assert (tmp_path / "generated/include/codegen/sm90/skeleton.cuh").is_file()


@pytest.mark.parametrize("first", ["runtime", "codegen", "cutlass_codegen", "cutlass_codegen.runtime"])
@pytest.mark.parametrize("place", ["wheel", "clone"])
def test_the_short_names_are_the_very_same_modules(sites, tmp_path, first, place):
    source = f"""
        import {first}
        import codegen.config.loader, cutlass_codegen.config.loader, cutlass_codegen.runtime.core.errors, runtime
        from runtime.core import errors
        assert (codegen, runtime) == (cutlass_codegen, cutlass_codegen.runtime)
        assert errors is cutlass_codegen.runtime.core.errors and errors.Error is runtime.Error
        print(codegen.config.loader.__name__, errors.__spec__.name, errors.log.name)
    """
    environment = os.environ | {"PYTHONPATH": str(sites["full"] if place == "wheel" else ROOT)}
    names = run_python(source, cwd=tmp_path, env=environment)
    assert names == "cutlass_codegen.config.loader cutlass_codegen.runtime.core.errors runtime"


def test_a_service_with_modules_of_the_short_names_still_imports_us(sites, tmp_path):
    for name in ("runtime", "codegen"):
        (tmp_path / f"{name}.py").write_text("OWN = True")
    source = """
        import runtime, cutlass_codegen.cli, cutlass_codegen.runtime, codegen
        print(runtime.OWN, codegen.OWN, isinstance(cutlass_codegen.jit(), cutlass_codegen.runtime.Library))
    """
    assert run_python(source, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(sites["full"])}) == "True True True"
