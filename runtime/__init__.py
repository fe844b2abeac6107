"""Opens a bundle of generated kernels and launches them on the caller's arrays.

Importing this package starts no CUDA. It imports itself relatively, so it can be vendored under another name.
"""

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
)
from .library import Library, load
from .ops.pack_filter import PackedFilter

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
    "RepackError",
    "RepackWarning",
    "ToolchainError",
    "load",
]
