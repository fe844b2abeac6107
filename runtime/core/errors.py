"""Every error that the runtime raises, and its logger. Errors about arguments come before anything is launched."""

import difflib
import logging
import zlib
from collections.abc import Iterable, Mapping

# It is called "runtime", unless the package has been vendored under another name.
log = logging.getLogger(__name__.removesuffix(".core.errors").removeprefix("cutlass_codegen."))


class Error(Exception):
    """The base of all our errors."""


class ArgumentError(Error, ValueError):
    """An argument has a shape, a value or a place in memory that the operation cannot take."""


class ArgumentTypeError(Error, TypeError):
    """An argument is missing or unexpected, or has the wrong type or dtype."""


class RepackError(ArgumentError):
    """A call needs a hidden copy, and the library was opened with `repack="error"`."""


class RepackWarning(UserWarning):
    """A call needs a hidden copy, and the library was opened with `repack="warn"`."""


class NoKernelError(Error, LookupError):
    """No kernel in the bundle has this name, or can serve this call."""


class BundleError(Error):
    """A bundle is missing, damaged or of an unknown version, or cannot be written."""


class WeightFileError(Error):
    """A file of quantized weights is missing, damaged or of an unknown version, or cannot be written."""


class ToolchainError(Error):
    """NVRTC or a header package is missing."""


class CompileError(Error):
    """NVRTC refused a kernel. `log` holds all that it printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class DeviceError(Error):
    """There is no usable driver or GPU, or the driver reported a failure."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or else lists them."""
    choices = list(known)
    # With this cutoff, 'rwo' is 'row', and 'bits' is not 'splits'.
    if close := difflib.get_close_matches(word[:200], choices, n=1, cutoff=0.65):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices[:24])}{', ...' if len(choices) > 24 else ''}."


def no_kernel(config: Mapping[str, object]) -> NoKernelError:
    """Prints a kernel's keys as YAML, without those that are empty. A tag keeps its name apart from others."""

    def flow(value: object) -> object:
        return "{" + ", ".join(f"{key}: {x}" for key, x in value.items()) + "}" if isinstance(value, dict) else value

    config = {**config, "name": f"{config['name']}_{zlib.crc32(repr(config).encode()) % 2**16:04x}"}
    yaml = "\n    ".join(f"{key}: {flow(value)}" for key, value in config.items() if value)
    return NoKernelError(
        f"no kernel in the bundle serves this {config['op']}."
        f" If it was saved from a JIT, make this call there too. Otherwise, add one to the config:\n\n  - {yaml}\n"
    )
