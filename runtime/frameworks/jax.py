"""JAX arrays, eagerly. JAX shows no stream, so a call waits for its inputs and then for its result."""

from collections.abc import Hashable
from typing import Any

import jax

from ..core.errors import ArgumentTypeError
from ..dtypes import DTYPES
from ..planning.views import View
from . import foreign


class Adapter(foreign.Adapter):
    waits = True

    def read(self, value: Any, name: str, stream: int) -> tuple[Any, Hashable]:
        if isinstance(value, jax.core.Tracer):
            raise ArgumentTypeError(f"{name} is being traced. Call these kernels outside jax.jit.")
        if len(value.devices()) > 1:
            raise ArgumentTypeError(f"{name} is sharded, and must be on one device.")
        address, layout = super().read(value.block_until_ready(), name, stream)
        return address, self.layout(layout)._replace(readonly=True)

    def empty(self, like: Any, out: View, stream: int) -> tuple[Any, int]:
        array = jax.numpy.empty(out.shape, DTYPES[out.dtype].array_name, device=like.device).block_until_ready()
        return array, array.unsafe_buffer_pointer() if array.size else 0
