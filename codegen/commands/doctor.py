"""`codegen doctor`."""

import functools
import os
import platform
from collections.abc import Callable
from importlib import metadata

from cutlass_codegen import runtime
from cutlass_codegen.runtime.compile import cache, toolchain
from cutlass_codegen.runtime.core import archs, driver

from ..errors import CheckError
from .common import print_table


def doctor() -> None:
    """Show what is installed and what is missing. Only a missing compiler is a failure."""
    compiler: dict[str, Callable[[], str]] = {"NVRTC": toolchain.nvrtc_version}
    compiler |= {name: functools.partial(_headers, name) for name in toolchain.HEADER_PACKAGES}
    others: dict[str, Callable[[], str]] = {"cache": _cache, "GPU": _gpu}
    packages = ("cutlass-codegen", "cuda-bindings", "torch", "matplotlib")
    others |= {name: functools.partial(metadata.version, name) for name in packages}
    rows = [("Python", "ok", platform.python_version())]
    for name, probe in (compiler | others).items():
        try:
            rows.append((name, "ok", probe()))
        except runtime.Error as error:
            rows.append((name, "missing", str(error)))
        except metadata.PackageNotFoundError:
            rows.append((name, "missing", "`codegen bench` needs it" if name in packages[-2:] else "not installed"))
    print_table(("part", "state", "detail"), rows)
    if missing := [name for name, state, _ in rows if state != "ok" and name in compiler]:
        raise CheckError(f"Kernels cannot be compiled without: {', '.join(missing)}.")


def _headers(name: str) -> str:
    folder = toolchain.header_folder(name)
    return f"{metadata.version(name)} in {folder}"


def _cache() -> str:
    folder = cache.default_folder()
    nearest = folder and next((x for x in (folder, *folder.parents) if os.path.exists(x)), None)
    if not (nearest and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise runtime.Error(f"{folder or 'no folder'} cannot be written. Set {cache.ENVIRONMENT}.")
    return str(folder)


def _gpu() -> str:
    version, device = driver.start(), driver.device(0)
    text = f"{device.name}, {device.arch}, {device.sms} SMs, CUDA {version // 1000}.{version % 1000 // 10}"
    if device.capability < archs.OLDEST:
        raise runtime.Error(f"{text}. Kernels need sm_80 or later.")
    return text
