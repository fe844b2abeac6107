"""JAX arrays. Outside `jax.jit`, JAX shows no stream, so a call waits for its inputs and then for its result."""

from typing import Any

import jax

from ..core.errors import ArgumentTypeError
from ..dtypes import KNOWN_DTYPES
from ..planning.views import Layout
from ..quantized.weight import QuantizedWeight
from ..scaled import Scaled
from . import foreign
from .base import Reading, Shape, TracedError
from .jax_staging import stage

# So that either can be an argument of a jitted function.
_WEIGHT_ARRAYS = ["_words", "_factors", "_order", "_multipliers"]
jax.tree_util.register_dataclass(QuantizedWeight, _WEIGHT_ARRAYS, ["_layout"])
jax.tree_util.register_pytree_node(Scaled, lambda x: ((x.values, x.scales), x.block), Scaled._unchecked)


class Adapter(foreign.Adapter):
    waits = True

    def read(self, value: Any, name: str, stream: int) -> Reading:
        if isinstance(value, jax.core.Tracer):
            raise TracedError(f"{name} is being traced. Plan and warm outside jax.jit.", stage)
        if len(value.devices()) > 1:
            raise ArgumentTypeError(f"{name} is sharded, and must be on one device.")
        return super().read(value.block_until_ready(), name, stream)

    def layout(self, shape: Shape, strides: Shape, kind: Any) -> Layout:
        return super().layout(shape, strides, kind)._replace(readonly=True)

    def empty(self, like: Any, device: int, shape: Shape, strides: Shape, dtype: str, stream: int) -> tuple[Any, int]:
        array = jax.numpy.empty(shape, KNOWN_DTYPES[dtype].array_name, device=like.device).block_until_ready()
        return array, array.unsafe_buffer_pointer() if array.size else 0
