"""`codegen export`, and its launchers built with CMake and nvcc."""

import ctypes
import math
import random
import re
import shutil
import subprocess

import numpy
import pytest

import runtime
from codegen.ops import OPERATIONS
from codegen.rehearsal import rehearse, typical_device
from runtime.compile import toolchain
from runtime.planning.arguments import Mapped

from ..support.cpp import needs_compiler
from ..support.helpers import ROOT, library_of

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
  - {name: int4, op: gemm, dtype: {a: bf16, b: int4}, tile: 32x128x128}
  - {name: mxfp4, op: grouped_gemm, dtype: {a: bf16, b: mxfp4}, tile: 32x128x128}
  - {name: blocks, op: gemm, dtype: e4m3, scales: {a: [1, 128], b: [128, 128]}}
  - {name: cached, op: attention, dtype: bf16, kv_dtype: e4m3, head_dim: 64, mask: true}
  - {name: back, op: attention_backward, dtype: bf16, head_dim: 64, causal: true}
  - {name: volume, op: conv3d, dtype: bf16}
  - {name: spread, op: conv_transpose2d, dtype: bf16}
  - {name: filters, op: conv2d_filter_grad, dtype: bf16}
  - {name: experts, op: grouped_weight_grad, dtype: bf16}
"""
EXPORTED = ["linear", "conv", "attend", "routed", "program"]
IMAGES = "batch=1..4,height=3..40,width=3..40,channels=64,filters=72,size=3,stride=2"
RANGES = {
    "linear": "m=1..5000,n=264,k=2000..2010",
    "conv": IMAGES,
    "attend": "batch=1..2,heads=4,group=2,queries=1..130,keys=1..900",
    "routed": "tokens=1..3000,experts=7,k=128,n=264",
    "program": "m=1..9000,n=520,k=64",
    "int4": "m=1..300,n=512,k=4096",
    "mxfp4": "tokens=1..300,experts=3,k=256,n=256",
    "blocks": "m=1..600,n=384,k=1024",
    "cached": "heads=2,queries=1..70,keys=60..400",
    "back": "heads=2,queries=1..300,keys=1..300",
    "volume": "depth=3..6,height=3..9,width=8,channels=64,filters=64,size=3",
    "spread": IMAGES.replace("40", "12"),
    "filters": IMAGES.replace("40", "20"),
    "experts": "tokens=1..900,experts=3,k=128,n=264",
}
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


def draw_shapes(kernel, text, count):
    """The least, the greatest, and some between."""
    draw, keys = random.Random(0), OPERATIONS[kernel.op].shapes
    for pick in (min, max, *[draw.randint] * (count - 2)):
        given = (pair.split("=") for pair in text.split(","))
        sizes = {key: pick(*(int(x.split("..")[end]) for end in (0, -1))) for key, x in given}
        yield {key: x for key, (x,) in keys.model_validate(sizes)}


class Launcher:
    def __init__(self, path):
        self.shim = ctypes.CDLL(path)
        self.shim.address_of_run.restype, self.shim.scratch_bytes.restype = ctypes.c_void_p, ctypes.c_size_t

    def scratch_bytes(self, shape):
        return self.shim.scratch_bytes((ctypes.c_int * len(shape))(*shape.values()))

    def run(self, shape, *values):
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *map(type, values), ctypes.c_void_p)
        return function(self.shim.address_of_run())((ctypes.c_int * len(shape))(*shape.values()), *values, None)


@needs_compiler
@pytest.mark.parametrize("name", [x if x in EXPORTED[:3] else pytest.param(x, marks=pytest.mark.slow) for x in RANGES])
def test_a_launcher_plans_any_size_of_its_ranges_as_the_runtime_does(load, command, here, name):
    kernel = load(CONFIG).members[name].design.kernel
    assert command("export", name, "--out", "it", "--shape", RANGES[name], "--sms", "132").status == 0
    source, header = ((here / f"it/{name}.{end}").read_text() for end in ("cpp", "h"))
    entries = "".join(f"{x} {{ return nullptr; }}" for x in re.findall(r"^const void\* \w+\(\)", source, re.M))
    (here / "shim.cpp").write_text(SHIM.format(name=name) + entries)
    sources = "shim.cpp", f"it/{name}.cpp", ROOT / "tests/templates/stand_in_runtime.cpp"
    folders = (f"-I{x}" for x in ("it", "it/include", *toolchain.include_folders()[1:-1]))
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    subprocess.run(["g++", *flags, *folders, *sources, "-o", "it.so"], check=True)
    launcher, kinds = Launcher(here / "it.so"), {"float": ctypes.c_float, "int": ctypes.c_int}
    values = [kinds.get(x, ctypes.c_void_p)(4096) for x in re.findall(r", (?:const )?(void|float|int)", header)]

    def planned(launch):
        """Its blocks, its integers but those of the program's indexed arrays, and its tensor maps' extents."""
        found = {"blocks": launch.blocks}
        for x in launch.kernel.launch.parameters:
            if isinstance(value := launch.values[x.name], Mapped):
                found[x.name] = [*value.axes()[0] * value.used, *[0] * 5][:5]
            elif x.type.startswith("int") and not (name == "program" and re.search("_(c|keys)$", x.name)):
                found[x.name] = value
        return found

    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def note(blocks, arguments):
        got.append({"blocks": blocks})
        for x, address in zip(planner.launches[len(got) - 1].kernel.launch.parameters, arguments, strict=False):
            if x.name in expected[len(got) - 1]:
                cell = {"tensor_map": ctypes.c_int64 * 7, "int64": ctypes.c_int64}.get(x.type, ctypes.c_int)
                got[-1][x.name] = read.value if hasattr(read := cell.from_address(address), "value") else read[2:]

    ctypes.c_void_p.in_dll(launcher.shim, "note").value = ctypes.cast(note, ctypes.c_void_p).value
    for shape in draw_shapes(kernel, RANGES[name], 40):
        planner, got = rehearse(kernel, shape, typical_device(kernel.arch)), []
        expected = [*map(planned, planner.launches)]
        assert (launcher.run(shape, *values), launcher.scratch_bytes(shape)) == (0, planner.scratch_bytes)
        assert got == expected
    assert launcher.run(dict.fromkeys(shape, 10**6), *values) == 801  # cudaErrorNotSupported


@pytest.mark.parametrize(
    ("name", "shape", "text"),
    [
        ("linear", "9..1x64x64", "from its least"),
        ("attend", "heads=1..4,queries=1,keys=9", "heads cannot be a range"),
        ("linear", "1..99999x8..99999x8..99999", "Narrow one"),
    ],
)
def test_a_bad_range_is_refused(load, command, name, shape, text):
    load(CONFIG)
    status, _, error = command("export", name, "--out", "it", "--shape", shape)
    assert (status, text in error) == (2, True)


def test_weights_are_packed_with_every_term_or_refused(load, command, here):
    load(CONFIG)
    codes, scales = numpy.arange(256 * 64).reshape(256, 64) % 16, numpy.full((2, 64), 0.5, "f2")
    runtime.save_weights("w.safetensors", {"up": runtime.QuantizedWeight.from_codes(codes, scales)})
    arguments = "--out", "it", "--shape", "1..9x64x256", "--weights", "w.safetensors"
    assert command("export", "int4", *arguments).status == 0
    factors = numpy.fromfile(here / "it/weights/up.b_scales.bin", "u2").reshape(2, 3, 64)
    assert (factors == numpy.array([0, 0x3F00, 0])[:, None]).all()  # no zeros, 0.5 in bf16, and no offsets
    assert (here / "it/weights/up.b.bin").stat().st_size == 256 * 64 // 2
    assert "takes no quantized weight" in command("export", "bare", *arguments)[2]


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
@pytest.mark.parametrize("name", RANGES)
def test_a_launcher_gives_the_runtimes_bits_at_three_sizes(load, command, here, torch, name):
    from codegen.checks.inputs import Inputs
    from codegen.checks.tensors import Tensors

    design = load(CONFIG).members[name].design
    assert command("export", name, "--out", "exported", "--shape", RANGES[name]).status == 0
    build(here, name, name)
    launcher, library = Launcher(here / "build/libshim.so"), library_of(here / "bundle", design)
    for shape in draw_shapes(design.kernel, RANGES[name], 3):
        call = OPERATIONS[design.kernel.op].call(design.kernel.spec | {"scale_dtype": "fp32"}, shape)
        inputs = Inputs(call, Tensors())
        inputs.run(library[name])
        expected, arrays, others = [x.clone() for x in inputs.outputs], [], []
        for argument, x in zip(call.arrays, inputs.arrays, strict=True):
            if isinstance(x, runtime.QuantizedWeight):
                x.save("w.safetensors")
                sizes = ",".join(f"{key}={size}" for key, size in shape.items())
                command("export", name, "--out", "packed", "--shape", sizes, "--weights", "w.safetensors", "--force")
                files = sorted((here / "packed/weights").iterdir(), key=lambda x: len(x.name))
                assert files[0].name == f"weight.{argument}.bin"
                parts = [torch.from_numpy(numpy.fromfile(file, "u1")).cuda() for file in files]
            else:
                parts = [x.values, x.scales.contiguous()] if isinstance(x, runtime.Scaled) else [x]
            arrays, others = [*arrays, parts[0]], others + parts[1:]
        scratch = torch.empty(launcher.scratch_bytes(shape), dtype=torch.uint8, device="cuda")
        given = *arrays, *others, *inputs.operands.values(), *(x.fill_(math.nan) for x in inputs.outputs), scratch
        described, values = [*[None] * len(arrays + others), *call.operands.values(), *call.outputs.values(), None], []
        for x, array in zip(given, described, strict=True):
            values.append(ctypes.c_float(x) if isinstance(x, float) else ctypes.c_void_p(x.data_ptr()))
            values += map(ctypes.c_int, x.shape[-array.free_axes :] if array and array.free_axes else ())
        assert launcher.run(shape, *values) == 0
        torch.testing.assert_close(inputs.outputs, expected, rtol=0, atol=0, equal_nan=name == "program")


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
@pytest.mark.parametrize("name", [*EXPORTED[1:], "int4", "blocks"])
def test_nvcc_builds_each_operation(load, command, here, name):
    load(CONFIG)
    assert command("export", name, "--out", "exported", "--shape", RANGES[name]).status == 0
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
