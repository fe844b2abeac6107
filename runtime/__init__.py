"""Opens a bundle of generated kernels and launches them on the caller's arrays.

Importing this package starts no CUDA. It imports itself relatively, so it can be vendored under another name.
"""

import importlib
import os
from typing import Any

if __name__ == "runtime" and os.path.isdir(os.path.join(__path__[0], os.pardir, "cutlass_codegen")):
    # A clone is on the path, and this folder was found by its own name.
    importlib.import_module("cutlass_codegen.runtime.aliases").install(__name__, "cutlass_codegen.runtime")

from .core.errors import (
    ArgumentError,
    ArgumentTypeError,
    BundleError,
    CompileError,
    DeviceError,
    Error,
    NoKernelError,
    RepackError,
    RepackWarning,
    ToolchainError,
    WeightFileError,
)
from .library import Library, load
from .ops.block_mask import BlockMask
from .ops.pack_filter import PackedFilter
from .planning.plan import Report
from .quantized.weight import QuantizedWeight, load_weights, save_weights
from .scaled import Scaled

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BlockMask",
    "BundleError",
    "CompileError",
    "DeviceError",
    "Error",
    "Library",
    "NoKernelError",
    "PackedFilter",
    "QuantizedWeight",
    "RepackError",
    "RepackWarning",
    "Report",
    "Scaled",
    "ToolchainError",
    "WeightFileError",
    "load",
    "load_weights",
    "save_weights",
]


def __getattr__(name: str) -> Any:
    """`runtime.torch` imports torch, so it waits to be asked for."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".torch", __name__)
