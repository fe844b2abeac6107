"""JAX arrays, eagerly. JAX shows no stream, so a call waits for its inputs and then for its result."""

from typing import Any

import jax

from ..core.errors import ArgumentTypeError
from ..dtypes import KNOWN_DTYPES
from ..planning.views import Layout
from . import foreign
from .base import Reading, Shape


class Adapter(foreign.Adapter):
    waits = True

    def read(self, value: Any, name: str, stream: int) -> Reading:
        if isinstance(value, jax.core.Tracer):
            raise ArgumentTypeError(f"{name} is being traced. Call these kernels outside jax.jit.")
        if len(value.devices()) > 1:
            raise ArgumentTypeError(f"{name} is sharded, and must be on one device.")
        return super().read(value.block_until_ready(), name, stream)

    def layout(self, shape: Shape, strides: Shape, kind: Any) -> Layout:
        return super().layout(shape, strides, kind)._replace(readonly=True)

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        array = jax.numpy.empty(shape, KNOWN_DTYPES[dtype].array_name, device=like.device).block_until_ready()
        return array, array.unsafe_buffer_pointer() if array.size else 0
