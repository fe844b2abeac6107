"""An operation as a custom op that autograd can go back through."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..core.errors import ArgumentError, NoKernelError
from ..dtypes import FLOATS
from ..epilogue import ANY, MAIN, parse
from ..epilogue.derivative import SUMS, Derivative, obstacle, terms_of
from ..library import Library
from ..planning.operation import Operation
from ..product import derivatives
from ..product.spec import Types
from . import registry
from .backward.record import Backward, Record, Shape, by_key
from .custom_ops import NAMESPACE, CustomOps, is_traced, torch_dtype
from .schemas import Variable


def wanted_in(op: Operation, arrays: Sequence[Any], named: Mapping[str, Any]) -> str:
    """The keys of the inputs that need gradients."""
    inputs = by_key(op, arrays, named)
    return " ".join([key for key, x in inputs.items() if isinstance(x, torch.Tensor) and x.requires_grad])


def refuse_second_derivatives(name: str) -> None:
    """In a backward pass, grad mode is on only for `create_graph=True`."""
    if torch.is_grad_enabled():
        raise ArgumentError(f"{name} has no second derivatives, so its backward pass cannot take create_graph=True.")


class _Plan(NamedTuple):
    types: Types
    wanted: frozenset[str]  # as `derive` takes them
    derivative: Derivative  # for all the outputs' gradients
    emitted: bool

    @property
    def outputs(self) -> list[str]:
        return [*parse(self.derivative.forward, ANY).outputs]

    def operand_name(self, output: str) -> str:
        return self.derivative.main if output == MAIN else output


class Training:
    """Its op is told which inputs want gradients. It returns the call's results, and then any that it keeps."""

    def __init__(self, custom: CustomOps, backward: Backward, wrap: Callable[[Library], Any]) -> None:
        self._custom, self._schema, self._backward, self._wrap = custom, custom.schema, backward, wrap
        self._plans: dict[Hashable, _Plan] = {}
        self.op = torch.library.custom_op(
            f"{NAMESPACE}::{custom.op.name}_training",
            functools.partial(self._forward, custom.run),
            mutates_args=(),
            schema=f"(str library, str kernel, {custom.schema.parameters}, str wanted) -> Tensor[]",
        )
        self.op.register_fake(functools.partial(self._forward, custom.allocate))
        self.op.register_autograd(self._go_back, setup_context=self._save)

    def _plan(self, library: str, kernel: str, flat: Sequence[Any], wanted: str) -> _Plan:
        options, arrays, named, _ = self._schema.restored(flat, lambda _: 1.0)
        dtypes = [(key, getattr(x, "dtype", None)) for key, x in by_key(self._custom.op, arrays, named).items()]
        if (key := (library, kernel, wanted, repr(options), *dtypes)) in self._plans:
            return self._plans[key]
        types, keys = self._custom.infer(library, kernel, flat)[1].types, {*wanted.split()}
        operands = keys & {*types.formula.arrays}
        for name in sorted(
            keys - operands if types.format.a.dtype not in FLOATS else keys & {*self._custom.op.optional_arrays}
        ):
            raise ArgumentError(
                f"{name.lstrip('_')} needs a gradient, which 8-bit factors and the scales of a weight cannot have."
            )
        for reason in filter(None, (obstacle(types.formula, name) for name in sorted(operands))):
            raise ArgumentError(reason)
        store = registry.serve(library, kernel, lambda x: x._store)
        emitted = derivatives.emitted_for(
            types, (x for name in [kernel] * bool(kernel) or store.families for x in store.named(name))
        )
        asked = frozenset(operands | ({SUMS} if keys - operands else set()))
        return self._plans.setdefault(
            key, _Plan(types, asked, emitted or derivatives.made_for(types, asked), bool(emitted))
        )

    def _forward(self, run: Callable[..., list[Any]], library: str, kernel: str, *arguments: Any) -> list[Any]:
        *flat, wanted = arguments
        types, _, derivative, _ = self._plan(library, kernel, flat, wanted)
        if not derivative.kept:
            return run(library, kernel, *flat)
        dtypes = {name: types.dtype_of(name) for name in types.formula.outputs} | derivative.kept
        options = {"epilogue": derivative.forward, "out_dtype": (*dtypes.items(),), "precision": types.format.precision}
        with _advising():
            return run(library, "", *self._schema.with_options(flat, **options))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        library, kernel, *flat, wanted = inputs
        plan, (options, arrays, named, sms) = (
            self._plan(library, kernel, flat, wanted),
            self._schema.restored(flat, Variable),
        )
        keys, given = {*wanted_in(self._custom.op, arrays, named).split()}, by_key(self._custom.op, arrays, named)
        for key in sorted(keys - {*wanted.split()}):
            raise ArgumentError(f"{key.lstrip('_')} needs a gradient, and had none when this graph was made.")
        results = dict(zip(plan.outputs, output, strict=True))
        ctx.mark_non_differentiable(*(x for name, x in results.items() if name not in plan.derivative.incoming))
        ctx.set_materialize_grads(False)

        terms = terms_of(plan.types.formula) if SUMS in plan.wanted else ()
        read = {*plan.derivative.steps_for([*plan.wanted - {SUMS}, *terms])[1], *self._backward.inputs_read(keys)}
        held = given | {plan.operand_name(name): x for name, x in results.items()}
        held = {key: x for key, x in held.items() if key in read}
        tensors = {key: x.tensor if isinstance(x, Variable) else x for key, x in held.items() if type(x) is not float}
        ctx.save_for_backward(*tensors.values())
        shapes = {key: Shape(x.shape, x.stride(), x.dtype) for key, x in given.items() if isinstance(x, torch.Tensor)}
        options = options._replace(precision=plan.types.format.precision)
        numbers = {key: x for key, x in held.items() if key not in tensors}
        ctx.record = Record(options, sms, plan.types.formula, plan.derivative, frozenset(keys), shapes, numbers, {})
        ctx.call, ctx.saved = (library, kernel, plan), [*tensors]
        ctx.places = [None, None, *self._schema.places(flat), None]
        ctx.results = {name: x.shape for name, x in results.items()}

    def _go_back(self, ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
        refuse_second_derivatives(self._custom.op.name)
        library, kernel, plan = ctx.call
        arrived = {name: x for name, x in zip(plan.outputs, gradients, strict=True) if x is not None}
        found = {}
        if arrived := {name: x for name, x in arrived.items() if name in plan.derivative.incoming}:
            with _advising():
                found = self._backward.gradients(registry.serve(library, kernel, self._wrap), _record(ctx, arrived))
        return tuple([*map(found.get, x)] if isinstance(x, list) else found.get(x) for x in ctx.places)


def _record(ctx: Any, arrived: dict[str, Any]) -> Record:
    plan: _Plan = ctx.call[-1]
    record: Record = ctx.record
    like, derivative = next(iter(arrived.values())), plan.derivative
    if plan.emitted:
        for name in derivative.incoming.keys() - arrived.keys():
            arrived[name] = like.new_zeros(ctx.results[name], dtype=torch_dtype(plan.types.dtype_of(name)))
    else:
        derivative = derivatives.made_for(plan.types, plan.wanted, frozenset(arrived))
    saved = dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
    scalars = [name for name, kind in record.program.operands if kind == "scalar" and name in saved]
    saved |= {name: Variable(saved[name]) if is_traced(like) else float(saved[name]) for name in scalars}
    results = {key: (name, saved.pop(key)) for name in plan.outputs if (key := plan.operand_name(name)) in saved}
    results |= {derivative.incoming[name]: (name, x) for name, x in arrived.items()}
    return record._replace(derivative=derivative, inputs=record.inputs | saved, results=results)


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except NoKernelError as error:
        raise NoKernelError(
            f"for a gradient, {error}\nIn a config, `backward: true` emits all that one takes."
        ) from None
