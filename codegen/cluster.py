"""A Ray cluster, for sweeps that outgrow one machine. Every node needs this same release installed."""

from typing import Any

from .errors import UsageError


def connect(address: str) -> Any:
    """Returns the module."""
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray. Install cutlass-codegen with its 'ray' extra.") from None
    if not ray.is_initialized():
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"--ray {address}: cannot connect. {error}") from None
    return ray
