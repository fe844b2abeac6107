"""Opens a bundle of generated kernels and launches them on the caller's arrays.

Importing this package starts no CUDA. It imports itself relatively, so it can be vendored under another name.
"""

import importlib
from typing import Any

from .errors import (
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
from .ops.pack_filter import PackedFilter
from .plan import Report
from .quantized.files import load_weights, save_weights
from .quantized.weight import QuantizedWeight

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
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
