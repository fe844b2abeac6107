"""Finding NVRTC, the headers and the driver, and what is said when one is missing."""

import dataclasses
import os
import sys
import types

import pytest
from cuda.bindings import driver as cuda

import runtime
from codegen.render import render
from runtime.compile import cache, toolchain
from runtime.core import driver
from runtime.core.program import Program

from ..support.helpers import design, run_python

# Each header is from another wheel, or includes one that is.
SOURCE = b"""
#include <cuda_fp16.h>
#include <mma.h>
#include <cuda/std/type_traits>
#include <cutlass/cutlass.h>
extern "C" __global__ void tiny(half* x) { *x = cutlass::NumThreadsPerWarp; }
"""
PROGRAM = Program("tiny", "sm_90a", SOURCE, {})


@pytest.fixture
def install(monkeypatch):
    """Makes these folders the only places where header wheels are installed."""

    def install(*sites):
        for package in ("cutlass_library", "nvidia"):
            spec = types.SimpleNamespace(submodule_search_locations=[str(site / package) for site in sites])
            monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(__spec__=spec))
        toolchain.headers_digest.cache_clear()

    toolchain.nvrtc_version()  # NVRTC itself stays the real one
    yield install
    toolchain.headers_digest.cache_clear()


@pytest.fixture
def site(tmp_path):
    """Wheels of one header each."""
    for package, folder, witness in toolchain.HEADER_PACKAGES.values():
        file = tmp_path / "site" / package / folder / witness
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("// one")
    return tmp_path / "site"


@pytest.mark.parametrize("wheel", toolchain.HEADER_PACKAGES)
def test_an_edited_header_misses_though_its_size_and_time_are_the_same(install, site, wheel):
    install(site)
    key = toolchain.cache_key(PROGRAM)
    header = site.joinpath(*toolchain.HEADER_PACKAGES[wheel])
    before = header.stat()
    header.write_text("// two")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    install(site)
    assert toolchain.cache_key(PROGRAM) != key


def test_a_moved_install_hits(install, site, tmp_path):
    program = Program("tiny", "sm_90a", b"#include <cuda_fp16.h>\n__global__ void tiny() {}", {})
    install(site)
    binary = cache.compile_cached(program, tmp_path / "cache")
    install(site.rename(tmp_path / "elsewhere"))
    assert cache.lookup(program, tmp_path / "cache") == binary


@pytest.mark.parametrize("wheel", toolchain.HEADER_PACKAGES)
def test_a_wheel_that_is_installed_apart_from_the_others_hits(install, site, tmp_path, wheel):
    install(site)
    key, header = toolchain.cache_key(PROGRAM), toolchain.HEADER_PACKAGES[wheel]
    os.renames(site.joinpath(*header), tmp_path.joinpath("apart", *header))
    install(site, tmp_path / "apart")
    assert toolchain.cache_key(PROGRAM) == key


@pytest.mark.parametrize("wheel", toolchain.HEADER_PACKAGES)
def test_a_missing_header_wheel_is_named(install, site, tmp_path, wheel):
    site.joinpath(*toolchain.HEADER_PACKAGES[wheel]).unlink()
    install(site)
    with pytest.raises(runtime.ToolchainError, match=f"the package {wheel}, which is not installed"):
        cache.compile_cached(PROGRAM, tmp_path / "cache")


def test_an_install_whose_path_has_spaces_compiles(install, tmp_path):
    site = tmp_path / "Program Files"
    site.mkdir()
    (site / "cutlass_library").symlink_to(toolchain.header_folder("nvidia-cutlass").parents[1])
    (site / "nvidia").symlink_to(toolchain.header_folder("nvidia-cuda-runtime").parents[1])
    install(site)
    assert all(folder.is_relative_to(site) for folder in toolchain.include_folders())
    assert toolchain.compile_program(PROGRAM).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("old_toolkit", [False, True])
def test_the_wheels_are_used_with_no_toolkit_or_an_old_one(tmp_path, old_toolkit):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUDA")} | {"PATH": ""}
    if old_toolkit:
        for file in ("include/cuda_fp16.h", "include/crt/mma.h", "lib64/libnvrtc.so.12", "lib64/libnvrtc.so"):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text("#error the old toolkit")
        environment |= {"CUDA_PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "CPATH": str(tmp_path / "include")}
    source = f"from runtime.compile.toolchain import *; print(compile_program({PROGRAM!r}).cubin[1:4].decode())"
    assert run_python(source, env=environment, timeout=120) == "ELF"


def test_a_missing_nvrtc_is_named(monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so.13: no such file")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)
    with pytest.raises(runtime.ToolchainError, match=r"nvidia-cuda-nvrtc.*Install the package cutlass-codegen"):
        toolchain.nvrtc_version.__wrapped__()


def no_driver():
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("version", "advice"),
    [
        (no_driver, "no NVIDIA driver was found.*580 or later"),
        (lambda: (cuda.CUresult.CUDA_SUCCESS, 12080), r"supports CUDA 12\.8.*Install driver 580"),
        (lambda: (cuda.CUresult.CUDA_SUCCESS, 13000), "finds no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
    ids=["no driver", "old driver", "no GPU"],
)
def test_an_unusable_driver_says_what_to_do(monkeypatch, version, advice):
    monkeypatch.setattr(cuda, "cuDriverGetVersion", version)
    monkeypatch.setattr(cuda, "cuInit", lambda flags: (cuda.CUresult.CUDA_ERROR_NO_DEVICE,))
    with pytest.raises(runtime.DeviceError, match=advice):
        driver.start.__wrapped__()


@pytest.mark.parametrize(
    ("edited", "misses"),
    [("codegen/first.cuh", True), ("codegen/sub/second.hpp", True), ("mine.h", True), ("codegen/other.cuh", False)],
)
def test_only_a_header_that_a_program_can_reach_is_in_its_key(edited, misses):
    texts = {"codegen/first.cuh": b'#include "sub/second.hpp"', "codegen/sub/second.hpp": b"", "codegen/other.cuh": b""}

    def key(texts):
        headers = {f"include/{path}": text for path, text in ({"mine.h": b""} | texts).items()}
        return toolchain.cache_key(Program("it", "sm_90a", b"#include <codegen/first.cuh>", headers))

    assert (key(texts | {edited: texts.get(edited, b"") + b" "}) != key(texts)) == misses


def test_abridged_headers_serve_our_kernels_and_any_other_program_gets_the_whole_ones(monkeypatch):
    replaced, real = [], toolchain._run_with
    monkeypatch.setattr(toolchain, "_run_with", lambda *given: replaced.append(bool(given[2])) or real(*given))
    toolchain.compile_program(render(design(tile="64x40x64", schedule="data_parallel")))
    assert replaced == [True]
    source = b"#include <codegen/prelude.cuh>\n__global__ void it(cute::UMMA::Major) {}"
    assert toolchain.compile_program(dataclasses.replace(render(design()), source=source)).cubin
    assert replaced == [True, True, False]
