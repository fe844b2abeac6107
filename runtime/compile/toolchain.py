"""NVRTC, and the headers that it reads from installed wheels. No CUDA toolkit is ever consulted."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from ..core.driver import CUDA
from ..core.errors import CompileError, ToolchainError
from ..core.manifest import sha256
from ..core.program import Binary, Program
from .abridging import abridged_headers

# Each header package: its Python package, its include folder, and a file that only it supplies.
_CUDA_HEADERS = {
    12: {
        "nvidia-cuda-runtime-cu12": ("nvidia", "cuda_runtime/include", "cuda_fp16.h"),
        "nvidia-cuda-nvcc-cu12": ("nvidia", "cuda_nvcc/include", "crt/mma.h"),
        "nvidia-cuda-cccl-cu12": ("nvidia", "cuda_cccl/include", "cuda/std/type_traits"),
    },
    13: {
        "nvidia-cuda-runtime": ("nvidia", "cu13/include", "cuda_fp16.h"),
        "nvidia-cuda-crt": ("nvidia", "cu13/include", "crt/mma.h"),
        "nvidia-cuda-cccl": ("nvidia", "cu13/include/cccl", "cuda/std/type_traits"),
    },
}
HEADER_PACKAGES = {"nvidia-cutlass": ("cutlass_library", "source/include", "cute/tensor.hpp"), **_CUDA_HEADERS[CUDA]}
_NVRTC_PACKAGE, _OUR_PACKAGE = (
    "nvidia-cuda-nvrtc" + "-cu12" * (CUDA == 12),
    "cutlass-codegen" + "[cu12]" * (CUDA == 12),
)

OPTIONS = (
    *("-std=c++17", "-default-device", "-DNDEBUG", "-Xptxas=-v"),
    "-modify-stack-limit=false",  # a failed compile otherwise leaves the whole process's stack limit raised
    "-D_CCCL_META_UNROLL_LIMIT=2",  # at its default of 16, libcu++'s type lists take a second to preprocess
)
PRECOMPILED_BYTES = 512 << 20  # CuTe with every wgmma takes 430 MiB
_OUR_HEADERS = "include/codegen/"
_TORCHS_HEADERS = ("cuda_stdint.h", "cudalibxt.h")  # of CUPTI and cuFFT. Installing torch must not change a cache key.
_ADVICE = f"Install the package {_OUR_PACKAGE}, which brings it, or load a bundle that `codegen build` has compiled."


def header_folder(distribution: str) -> Path:
    package, folder, witness = HEADER_PACKAGES[distribution]
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        if Path(root, folder, witness).is_file():
            return Path(root, folder)
    raise ToolchainError(
        f"compiling needs the headers of the package {distribution}, which is not installed ({witness} is missing)."
        f" {_ADVICE}"
    )


def include_folders() -> list[Path]:
    return list(dict.fromkeys(map(header_folder, HEADER_PACKAGES)))


@functools.cache
def nvrtc_version() -> str:
    from importlib import metadata  # slow to import, and a built bundle never gets here

    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise ToolchainError(
            f"compiling needs NVRTC, from the package {_NVRTC_PACKAGE}, and it cannot be loaded. {_ADVICE} ({error})"
        ) from None
    try:
        return f"{major}.{minor} (wheel {metadata.version(_NVRTC_PACKAGE)})"
    except metadata.PackageNotFoundError:
        return f"{major}.{minor}"


def architectures() -> list[str]:
    """Those that this NVRTC compiles for."""
    nvrtc_version()
    return [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]


@functools.cache
def headers_digest() -> str:
    """A hash of the wheels' headers by content, so that moving them changes nothing and editing one does."""
    digest, found = hashlib.sha256(), list[tuple[str, bytes]]()
    for folder in include_folders():
        if folder.name == "include" and folder.parent.name == "cu13":  # every NVIDIA wheel adds its own files here
            files = [*folder.glob("cuda*"), *folder.glob("vector_*"), *folder.glob("mma.h"), *folder.glob("crt/*")]
        else:
            files = list(folder.rglob("*"))
        files = [file for file in files if file.is_file() and file.name not in _TORCHS_HEADERS]
        found += ((str(file).removeprefix(str(folder)), file.read_bytes()) for file in files)
    for name, text in sorted(found):  # all together, since two wheels may be installed in one folder or in two
        digest.update(name.encode() + b"\0" + text)
    return digest.hexdigest()


def reachable(program: Program) -> Program:
    """Without those of our headers whose file name appears nowhere in the source, or in a header that is kept."""
    kept = {path: text for path, text in program.headers.items() if not path.startswith(_OUR_HEADERS)}
    unread = [program.source, *kept.values()]
    while unread:
        names = _header_names(unread.pop())
        found = {path: text for path, text in program.headers.items() if path.rpartition("/")[2] in names}
        unread += (text for path, text in found.items() if path not in kept)
        kept |= found
    return dataclasses.replace(program, headers=kept)


@functools.lru_cache(maxsize=256)
def _header_names(text: bytes) -> set[str]:
    """Comments are searched too, which at worst keeps a header that is not needed."""
    return {name.decode() for name in re.findall(rb"\b\w+\.(?:cuh|hpp)\b", text)}


def cache_key(program: Program) -> str:
    """Headers of ours that the program cannot reach play no part, so editing one kernel's spares the others' cubins."""
    return sha256(repr((reachable(program).digest, OPTIONS, program.flags, nvrtc_version(), headers_digest())).encode())


def compile_program(program: Program) -> Binary:
    cubin, log = _run(program, "CUBIN")
    registers = re.search(r"Used (\d+) registers", log)
    spills = sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", log))
    return Binary(cubin, int(registers[1]) if registers else 0, spills, "instructions are serialized" in log, CUDA)


def compile_ptx(program: Program) -> str:
    return _run(program, "PTX")[0].rstrip(b"\0").decode()


@functools.cache
def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    # The extra cu12 leaves both releases installed. The bindings take the one that is loaded, or else the newest.
    wheels = importlib.util.find_spec("nvidia") if CUDA == 12 else None
    for root in (wheels and wheels.submodule_search_locations) or ():
        if (library := Path(root, "cuda_nvrtc/lib/libnvrtc.so.12")).is_file():
            ctypes.CDLL(str(library))
            break
    return nvrtc


@functools.cache
def _reserve_heap() -> None:
    """Only once, because a new heap makes every precompiled header useless."""
    _nvrtc().nvrtcSetPCHHeapSize(PRECOMPILED_BYTES)


def _run(program: Program, product: str) -> tuple[bytes, str]:
    if not program.precompiled:  # which serves programs with other instructions too
        with contextlib.suppress(CompileError, OSError):
            return _run_with(program, product, abridged_headers(program, header_folder("nvidia-cutlass")))
    return _run_with(program, product, {})


def _run_with(program: Program, product: str, replaced: dict[str, bytes]) -> tuple[bytes, str]:
    options = [f"-arch={program.arch}", *OPTIONS, *program.flags, *(f"-I{folder}" for folder in include_folders())]
    nvrtc_version()
    nvrtc = _nvrtc()
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):  # from which on it has a cache of its own
        options.append("--no-cache")
    if program.precompiled:
        _reserve_heap()
        (folder := program.precompiled / str(os.getpid())).mkdir(parents=True, exist_ok=True)  # it serves one process
        options += ["--pch", f"--pch-dir={folder}", "--pch-messages=false"]
    headers = {path.removeprefix("include/"): text for path, text in program.headers.items()} | replaced
    names = [name.encode() for name in headers]
    file = f"{program.name}.cu".encode()
    _, handle = nvrtc.nvrtcCreateProgram(program.source, file, len(names), list(headers.values()), names)

    def fetch(what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(handle)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        result = b"" if status else fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
    if not result:
        first = next((line for line in log.splitlines() if re.search(r"\b(error|fatal)\b", line)), status.name)
        origin = f", from the template {program.template}," * bool(program.template)
        raise CompileError(f"kernel '{program.name}'{origin} does not compile: {first[:500]}", log)
    return result, log
