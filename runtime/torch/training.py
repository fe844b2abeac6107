"""An operation as a custom op that autograd can go back through."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..core.errors import ArgumentError, NoKernelError
from ..library import Library
from ..planning.operation import Operation
from . import registry
from .custom_ops import NAMESPACE, CustomOps, is_traced
from .schemas import Variable

Run = Callable[..., list[Any]]  # takes a custom op's arguments, and launches or only allocates


def by_key(op: Operation, arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """An operand may be called `b` too, but cannot start with `_`. So the positional arrays' keys do."""
    return {**{f"_{name}": x for name, x in zip(op.arrays, arrays, strict=True)}, **named}


def wanted_in(op: Operation, arrays: Sequence[Any], named: Mapping[str, Any]) -> str:
    """The keys of the inputs that need gradients."""
    inputs = by_key(op, arrays, named)
    return " ".join([key for key, x in inputs.items() if isinstance(x, torch.Tensor) and x.requires_grad])


def refuse_second_derivatives(name: str) -> None:
    """In a backward pass, grad mode is on only for `create_graph=True`."""
    if torch.is_grad_enabled():
        raise ArgumentError(f"{name} has no second derivatives, so its backward pass cannot take create_graph=True.")


class Training(abc.ABC):
    """Its op is told which inputs want gradients. It returns the call's results, and then any that it keeps."""

    def __init__(self, custom: CustomOps, wrap: Callable[[Library], Any]) -> None:
        self.custom, self.schema, self._wrap = custom, custom.schema, wrap
        self.op = torch.library.custom_op(
            f"{NAMESPACE}::{custom.op.name}_training",
            functools.partial(self._forward, custom.run),
            mutates_args=(),
            schema=f"(str library, str kernel, {custom.schema.parameters}, str wanted) -> Tensor[]",
        )
        self.op.register_fake(functools.partial(self._forward, custom.allocate))
        self.op.register_autograd(self._go_back, setup_context=self._save)

    @abc.abstractmethod
    def forward(self, run: Run, library: str, kernel: str, flat: Sequence[Any], wanted: str) -> list[Any]: ...

    @abc.abstractmethod
    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> dict[str, Any]:
        """The tensors and numbers that `gradients` will be given. `ctx.wanted` has the keys that need them."""

    @abc.abstractmethod
    def gradients(self, kernels: Any, ctx: Any, kept: dict[str, Any], arrived: Sequence[Any]) -> dict[str, Any]:
        """By the inputs' keys. One may have leading axes or others that its input lacks, and autograd sums those."""

    def _forward(self, run: Run, library: str, kernel: str, *arguments: Any) -> list[Any]:
        with _advising():
            return self.forward(run, library, kernel, arguments[:-1], arguments[-1])

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        library, kernel, *flat, wanted = inputs
        ctx.wanted = frozenset(wanted_in(self.custom.op, *self.schema.restored(flat, Variable)[1:3]).split())
        for key in sorted(ctx.wanted - {*wanted.split()}):
            raise ArgumentError(f"{key.lstrip('_')} needs a gradient, and had none when this graph was made.")
        ctx.set_materialize_grads(False)
        kept = self.keep(ctx, inputs, output)
        ctx.numbers = {key: x for key, x in kept.items() if not isinstance(x, torch.Tensor | Variable)}
        ctx.varies = {key: isinstance(x, Variable) for key, x in kept.items() if key not in ctx.numbers}
        ctx.save_for_backward(*(kept[key].tensor if varies else kept[key] for key, varies in ctx.varies.items()))
        ctx.library, ctx.places = (library, kernel), [None, None, *self.schema.places(flat), None]

    def _go_back(self, ctx: Any, arrived: Sequence[Any]) -> tuple[Any, ...]:
        refuse_second_derivatives(self.custom.op.name)
        (library, kernel), found, kept = ctx.library, {}, dict(ctx.numbers)
        if some := [x for x in arrived if x is not None]:
            for (key, varies), x in zip(ctx.varies.items(), ctx.saved_tensors, strict=True):
                kept[key] = x if not varies else Variable(x) if is_traced(some[0]) else float(x)
            with _advising():
                found = self.gradients(registry.serve(library, kernel, self._wrap), ctx, kept, arrived)
        return tuple([*map(found.get, x)] if isinstance(x, list) else found.get(x) for x in ctx.places)


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except NoKernelError as error:
        raise NoKernelError(
            f"for a gradient, {error}\nIn a config, `backward: true` emits all that one takes."
        ) from None
