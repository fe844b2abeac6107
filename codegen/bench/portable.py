"""The `portable` suite: our mma.sync kernels beside peers that use the same instructions, on whichever GPU this is."""

import contextlib
import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cuda

from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.compile import cache
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.program import Program

from .. import jit
from ..errors import CheckError, RuleError
from ..ops.attention import workloads as attention
from ..ops.gemm import config as gemm
from ..ops.gemm.bench import GemmContest
from ..ops.gemm.workloads import GemmWorkload
from ..render import Design, headers
from ..resolver import Resolver
from . import contest
from .report import Result
from .workloads import read_suites

SUITE = "portable"
_SIDE = 4096
# CUTLASS's own favourites for sm_80, with their warps and stages.
_TILINGS = (("128x256x64", "2x4", 3), ("128x256x32", "2x4", 3), ("128x128x32", "2x2", 4))
_HEADER_BYTES = 16  # of a Launch, before its Params


def measure(back_to_back: bool = False) -> Iterator[Result]:
    arch = driver.device(0).arch.removesuffix("a")
    yield from (_gemm(design, back_to_back) for design in designs(arch))
    library = jit(arch=arch)
    for workload in read_suites([attention.BENCHMARKS])["attention"]:
        if isinstance(workload, attention.AttentionWorkload) and workload.dtype == "fp16":
            result = contest.measure(library, dataclasses.replace(workload, peers=("flash2",)), back_to_back)
            yield dataclasses.replace(result, suite=SUITE, unit="µs")


def designs(arch: str) -> Iterator[Design]:
    for tile, warps, stages in _TILINGS:
        keys = {"op": "gemm", "dtype": "bf16", "arch": arch, "tile": tile, "warps": warps, "stages": stages}
        with contextlib.suppress(RuleError):  # for lack of shared memory
            yield gemm.design(gemm.Config.model_validate({"name": f"bf16_{tile}", **keys}), "bf16")


def stock(design: Design) -> Program:
    (m, n, k), warps, stages = (design.kernel.spec[key] for key in ("tile", "warps", "stages"))
    macros = {"TILE": f"{m}, {n}, {k}", "WARP_TILE": f"{m // warps[0]}, {n // warps[1]}, {k}", "STAGES": stages}
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items()).encode()
    source += Path(__file__).with_name("stock_sm80.cu").read_bytes()
    return Program("stock_sm80", design.kernel.arch, source, headers())


@dataclasses.dataclass(frozen=True)
class _BesideCutlass(GemmWorkload):
    cubin: bytes = b""

    def contest(self, library: Library) -> Any:
        return _StockContest(self)


class _StockContest(GemmContest):
    _workload: _BesideCutlass

    def peers(self) -> contest.Peers:
        (a, b), out = self.inputs.arrays, torch.full_like(self.inputs.outputs[0], math.nan)
        self._held = out  # the peer has only its address
        (multiply := _stock_call(self._workload.cubin, a, b, out))()
        if not out.allclose(a @ b, rtol=2**-6, atol=2**-6):
            raise CheckError("CUTLASS's kernel gives a wrong result, so nothing was timed.")
        return {"CUTLASS": multiply}

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        return {}


def _gemm(design: Design, back_to_back: bool) -> Result:
    cubin = cache.compile_cached(stock(design)).cubin
    workload = _BesideCutlass(SUITE, _SIDE, _SIDE, _SIDE, against_data_parallel=True, cubin=cubin)
    library = Library(Resolver(only=design), compile=True, cache_dir=None, repack="error")
    result = contest.measure(library, workload, back_to_back)
    return dataclasses.replace(result, workload=f"{_SIDE}x{_SIDE}x{_SIDE} {design.kernel.name}")


def _stock_call(cubin: bytes, *arrays: Any) -> Callable[[], None]:
    check = functools.partial(driver.check, doing="running CUTLASS's kernel")
    module = check(cuda.cuModuleLoadData(cubin))
    prepare, kernel = (check(cuda.cuModuleGetFunction(module, name)) for name in (b"prepare", b"stock_gemm"))

    def launch(function: Any, grid: list[int], threads: int, shared_bytes: int, *arguments: Any) -> None:
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream().cuda_stream
        check(
            cuda.cuLaunchKernel(function, *grid, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(addresses), 0)
        )

    written = torch.zeros(1024, dtype=torch.int32, device="cuda")
    pointers = (ctypes.c_void_p(x.data_ptr()) for x in (written, *arrays))
    launch(prepare, [1, 1], 1, 0, *pointers, ctypes.c_int(_SIDE))
    *grid, threads, shared_bytes = written[:4].tolist()
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cuda.cuFuncSetAttribute(kernel, limit, shared_bytes))
    params = ctypes.create_string_buffer(written.cpu().numpy().tobytes()[_HEADER_BYTES:])
    return functools.partial(launch, kernel, grid, threads, shared_bytes, params)
