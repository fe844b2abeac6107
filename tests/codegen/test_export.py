"""`codegen export`, and its launchers built with CMake and nvcc."""

import ctypes
import math
import shutil
import subprocess

import pytest

from codegen.ops import OPERATIONS

from ..support.helpers import library_of

CONFIG = """
kernels:
  - name: linear
    op: gemm
    dtype: bf16
    epilogue: alpha * gelu(acc + bias[n])
    shapes: [{m: 2100, n: 4200, k: 256}, {m: 33, n: 65, k: 9001}]
  - name: conv
    op: conv2d
    dtype: fp16
    shapes: [{batch: 2, height: 20, width: 21, channels: [3, 64], filters: 72, size: 3, stride: 2}]
  - {name: attend, op: attention, dtype: bf16, head_dim: 64, causal: true, shapes: [{heads: 3, queries: 99, keys: 900}]}
  - {name: routed, op: moe_gemm, dtype: bf16, shapes: [{tokens: 500, experts: 7, k: 128, n: 264}]}
  - name: program
    op: gemm
    dtype: bf16
    epilogue: "y = acc * c[pos[m], n % 64]; keys[slot[m], n - 64] = y; rows[m] = sum(y); down[n] = max(y); y"
    shapes: [{m: 300, n: 520, k: 64}]
  - {name: bare, op: gemm, dtype: bf16}
"""
EXPORTED = ["linear", "conv", "attend", "routed", "program"]
SHIM = """
#include "{name}.h"
extern "C" size_t scratch_bytes(const {name}_kernel::Shape* shape) {{ return {name}_kernel::scratch_bytes(*shape); }}
extern "C" void* address_of_run() {{ return reinterpret_cast<void*>(&{name}_kernel::run); }}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES CXX CUDA)
add_subdirectory(exported)
add_library(shim SHARED shim.cpp)
target_link_libraries(shim PRIVATE {target})
"""


def build(here, name, target):
    (here / "shim.cpp").write_text(SHIM.format(name=name))
    (here / "CMakeLists.txt").write_text(PROJECT.format(target=target))
    for step in (["-B", "build"], ["--build", "build", "-j", "3"]):
        built = subprocess.run(["cmake", *step], capture_output=True, text=True)
        assert built.returncode == 0, built.stdout[-2000:] + built.stderr[-2000:]


def test_only_the_helpers_that_are_launched_are_written_and_edits_are_kept(load, command, here):
    load(CONFIG)
    assert command("export", "linear", "--out", "it", "--shape", "128x128x128").status == 0
    assert [file.name for file in (here / "it/kernels").iterdir()] == ["linear.cu"]
    status, _, error = command("export", "linear", "--out", "it")
    assert (status, "is in the way" in error) == (2, True)
    assert command("export", "linear", "--out", "it", "--force").status == 0
    assert (here / "it/kernels/repack_sm_90a.cu").is_file()


@pytest.mark.parametrize("name", EXPORTED)
def test_each_operation_is_exported(load, command, here, name):
    load(CONFIG)
    assert command("export", name, "--out", "exported").status == 0
    assert (here / f"exported/kernels/{name}.cu").is_file()


@pytest.mark.parametrize(("name", "text"), [("linaer", "Did you mean 'linear'?"), ("bare", "pass --shape")])
def test_a_bad_request_is_refused(load, command, name, text):
    load(CONFIG)
    status, _, error = command("export", name, "--out", "it")
    assert (status, text in error) == (2, True)


@pytest.mark.gpu
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
@pytest.mark.parametrize("name", EXPORTED)
def test_a_launcher_gives_what_the_runtime_does(load, command, here, torch, name):
    from codegen.checks.inputs import Inputs
    from codegen.checks.tensors import Tensors

    design = load(CONFIG).members[name].design
    assert command("export", name, "--out", "exported").status == 0
    build(here, name, name)
    shim, kernel = ctypes.CDLL(here / "build/libshim.so"), design.kernel
    shim.address_of_run.restype, shim.scratch_bytes.restype = ctypes.c_void_p, ctypes.c_size_t
    library = library_of(here / "bundle", design)

    def run(shape, inputs):
        sizes = (ctypes.c_int * len(shape))(*shape.values())
        scratch = torch.empty(shim.scratch_bytes(sizes), dtype=torch.uint8, device="cuda")
        described = [*inputs.call.arrays.values(), *inputs.call.operands.values(), *inputs.call.outputs.values()]
        values, given = [], (*inputs.arrays, *inputs.operands.values(), *(x.fill_(math.nan) for x in inputs.outputs))
        for x, array in zip((*given, scratch), (*described, None), strict=True):
            values.append(ctypes.c_float(x) if isinstance(x, float) else ctypes.c_void_p(x.data_ptr()))
            values += map(ctypes.c_int, x.shape[-array.free_axes :] if array and array.free_axes else ())
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *map(type, values), ctypes.c_void_p)
        return function(shim.address_of_run())(sizes, *values, None)

    for shape in kernel.spec["shapes"]:
        inputs = Inputs(OPERATIONS[kernel.op].call(kernel.spec, shape), Tensors())
        inputs.run(library[name])
        expected = [x.clone() for x in inputs.outputs]
        assert run(shape, inputs) == 0
        torch.testing.assert_close(inputs.outputs, expected, rtol=2**-7, atol=1e-3, equal_nan=name == "program")
    assert run(dict.fromkeys(shape, 5), inputs) == 801  # cudaErrorNotSupported


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
@pytest.mark.parametrize("name", EXPORTED)
def test_nvcc_builds_each_operation(load, command, here, name):
    load(CONFIG)
    assert command("export", name, "--out", "exported").status == 0
    build(here, name, name)
    assert (here / "build/libshim.so").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
@pytest.mark.parametrize(("name", "target"), [("features", "features"), ("mma", "mma"), ("all", "all_kernel")])
def test_a_name_that_the_system_or_cmake_has_too_still_builds(load, command, here, name, target):
    load(f"kernels: [{{name: {name}, op: gemm, dtype: bf16, arch: sm_80, shapes: [{{m: 64, n: 64, k: 64}}]}}]")
    assert command("export", name, "--out", "exported").status == 0
    build(here, name, target)
    assert ctypes.CDLL(here / "build/libshim.so").scratch_bytes((ctypes.c_int * 4)(1, 2, 3, 4)) == 0
