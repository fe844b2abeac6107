"""Run by `.ci/run`, where only cutlass-codegen-runtime is installed. It takes a bundle that the full package built."""

import importlib.util
import shutil
import sys
import types

from fake_gpu import Array, FakeGpu

from cutlass_codegen import runtime
from cutlass_codegen.runtime.compile import cache

assert [
    x for x in ("codegen", "nvidia", "cutlass_library", "jinja2", "pydantic", "scipy") if importlib.util.find_spec(x)
] == []
compile_cached = cache.compile_cached
gpu = FakeGpu(types.SimpleNamespace(setattr=setattr))
cache.compile_cached = compile_cached


def call():
    runtime.load(sys.argv[1])["linear_gelu"](Array(16, 64), Array(32, 64).T, bias=Array(32))


call()
assert [launch["kernel"] for launch in gpu.launches] == ["linear_gelu"]
assert gpu.loaded[0].startswith(b"\x7fELF")

shutil.rmtree(f"{sys.argv[1]}/cubin")
try:
    call()
except runtime.ToolchainError as error:
    refusal = str(error)
assert "Install the package cutlass-codegen," in refusal
print("It launches the built bundle, and without its cubins says:", refusal)
