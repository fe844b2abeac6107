"""The `overhead` suite: the time to a first launch, and to compile."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from cutlass_codegen import runtime
from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.core.program import Program

from .. import jit
from ..build import compile_all
from ..ops.gemm import config as gemm
from ..render import headers, render
from .report import Result

# Prints the seconds to the first result of torch.mm, then from importing the runtime to ours.
_FIRST_LAUNCH = """
import sys, time, torch
a, b = (torch.randn(128, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
torch.cuda.synchronize()
start = time.perf_counter()
torch.mm(a, b.T)
torch.cuda.synchronize()
middle = time.perf_counter()
from cutlass_codegen import runtime
runtime.load(sys.argv[1], compile=False).gemm(a, b.T)
torch.cuda.synchronize()
print(middle - start, time.perf_counter() - middle)
"""


def measure(back_to_back: bool = False) -> Iterator[Result]:
    yield _first_launch()
    yield from compiles()


def _first_launch() -> Result:
    library, x = jit(), torch.ones(128, 64, device="cuda", dtype=torch.bfloat16)
    library.gemm(x, x.T)
    with tempfile.TemporaryDirectory() as folder:
        library.save(folder)
        output = subprocess.run([sys.executable, "-c", _FIRST_LAUNCH, folder], check=True, capture_output=True).stdout
    peer, ours = (float(seconds) * 1e6 for seconds in output.split())
    return Result("overhead", "import to first launch", "from a built bundle", ours, "first torch.mm", peer)


def compiles() -> Iterator[Result]:
    """The batch is built by one worker, and its time includes writing the precompiled headers."""

    def microseconds(*programs: Program) -> float:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as cold:
            if errors := [x.error for x in compile_all(programs, jobs=1, cache_dir=Path(cold)) if x.error]:
                raise runtime.CompileError(errors[0])
        return (time.perf_counter() - start) * 1e6 / len(programs)

    def ours(**keys: object) -> Program:
        config = gemm.Config.model_validate({"name": "it", "op": "gemm", "dtype": "bf16", **keys})
        return render(gemm.design(config, config.name))

    toolchain.headers_digest()  # which a process reads once
    batch = [ours(tile=x.tile, cluster=x.cluster, pingpong=x.pingpong) for x in gemm.POOL[::2]]
    stock = Program("stock", HOPPER, Path(__file__).with_name("stock_gemm.cu").read_bytes(), headers())
    cold_us, batch_us, stock_us = microseconds(ours()), microseconds(*batch), microseconds(stock)
    yield Result("overhead", "cold compile", "the default kernel", cold_us, "GemmUniversal", stock_us)
    yield Result(
        "overhead", "compile in a batch", f"{len(batch)} of the JIT's tilings", batch_us, "GemmUniversal", stock_us
    )
