"""A call inside `jax.jit`. It is planned when traced, and XLA launches it through its foreign-function interface."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError, DeviceError
from ..core.launch import launch
from ..dtypes import KNOWN_DTYPES, dtype_name
from ..planning.views import Layout, dense_strides
from . import dlpack


def stage(plan_for: Callable[..., Any], asked: Any, values: Sequence[Any], stream: int | None) -> Any:
    """XLA owns the results and the scratch, and gives each array row-major."""
    from jax.experimental.buffer_callback import buffer_callback  # from JAX 0.6.1 on

    if asked.outputs or stream is not None:
        raise ArgumentError(f"inside jax.jit there is no {'out' if asked.outputs else 'stream'}=.") from None
    if asked.op.check_results:
        raise ArgumentError(f"{asked.op.name} waits for its result. Call it outside jax.jit.") from None
    for name, x in zip(asked.names(), values, strict=True):
        if not isinstance(x, jax.Array | numbers.Real):
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}, beside arrays that JAX is tracing.") from None
    arrays = [x for x in values if isinstance(x, jax.Array)]
    scalars = [None if isinstance(x, jax.Array) else float(x) for x in values]
    layouts = [_layout(x) if isinstance(x, jax.Array) else None for x in values]
    plan_on = functools.cache(functools.partial(plan_for, asked, layouts))
    traced = plan_on(jax.local_devices()[0].local_hardware_id or 0)

    def run(context: Any, results: Sequence[Any], *inputs: Any) -> None:
        plan = plan_on(driver.current_device() or 0)
        if plan.scratch_bytes > traced.scratch_bytes:
            raise DeviceError(
                f"this call was planned for device {traced.device}, and device {plan.device} is unlike it."
            )
        addresses = (dlpack.read(x, None).address for x in (*inputs, *results))
        slots = [next(addresses) if x is None else x for x in scalars]
        with driver.on_device(plan.device):
            launch(plan.steps, [*slots, *addresses], _stream_of(context))

    shapes = [jax.ShapeDtypeStruct(shape, KNOWN_DTYPES[dtype].array_name) for shape, _, dtype in traced.results]
    shapes.append(jax.ShapeDtypeStruct((traced.scratch_bytes or 1,), "uint8"))
    *results, _ = buffer_callback(run, shapes, vmap_method="sequential", command_buffer_compatible=True)(*arrays)
    return traced.pack(results) if traced.pack else results[0]


def _layout(array: Any) -> Layout:
    return Layout(tuple(array.shape), dense_strides(array.shape), dtype_name(array.dtype), 0, 0)


def _stream_of(context: Any) -> int:
    return int(context.stream)
