"""What a product keeps for its backward pass, which its epilogue's derivative decides."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...core.errors import ArgumentError
from ...dtypes import FLOATS
from ...epilogue import ANY, MAIN, parse
from ...epilogue.derivative import SUMS, Derivative, is_scattered, terms_of
from ...library import Library
from ...product import addends, derivatives
from ...product.spec import Types
from .. import registry
from ..custom_ops import CustomOps, torch_dtype
from ..schemas import Variable
from ..training import Run, Training, by_key
from .record import Backward, Record, Shape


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


class ProductTraining(Training):
    def __init__(self, backward: Backward, custom: CustomOps, wrap: Callable[[Library], Any]) -> None:
        super().__init__(custom, wrap)
        self._backward = backward
        self._plans: dict[Hashable, _Plan] = {}

    def forward(self, run: Run, library: str, kernel: str, flat: Sequence[Any], wanted: str) -> list[Any]:
        types, _, derivative, _ = self._plan(library, kernel, flat, wanted)
        if not derivative.kept:
            return run(library, kernel, *flat)
        dtypes = {name: types.dtype_of(name) for name in types.formula.outputs} | derivative.kept
        options = {"epilogue": derivative.forward, "out_dtype": (*dtypes.items(),), "precision": types.format.precision}
        return run(library, "", *self.schema.with_options(flat, **options))

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> dict[str, Any]:
        library, kernel, *flat, wanted = inputs
        ctx.plan = plan = self._plan(library, kernel, flat, wanted)
        options, arrays, named, sms = self.schema.restored(flat, Variable)
        given, results = by_key(self.custom.op, arrays, named), dict(zip(plan.outputs, output, strict=True))
        ctx.mark_non_differentiable(*(x for name, x in results.items() if name not in plan.derivative.incoming))

        shapes = {key: Shape(x.shape, x.stride(), x.dtype) for key, x in given.items() if isinstance(x, torch.Tensor)}
        options = options._replace(precision=plan.types.format.precision)
        ctx.record = Record(options, sms, plan.types.formula, plan.derivative, ctx.wanted, shapes, {}, {})
        ctx.results = {name: x.shape for name, x in results.items()}
        terms = terms_of(plan.types.formula) if SUMS in plan.wanted else ()
        read = {*plan.derivative.steps_for([*plan.wanted - {SUMS}, *terms])[1], *self._backward.inputs_read(ctx.wanted)}
        held = given | {plan.operand_name(name): x for name, x in results.items()}
        return {key: x for key, x in held.items() if key in read}

    def gradients(self, kernels: Any, ctx: Any, kept: dict[str, Any], arrived: Sequence[Any]) -> dict[str, Any]:
        plan: _Plan = ctx.plan
        derivative, pairs = plan.derivative, zip(plan.outputs, arrived, strict=True)
        if not (incoming := {name: x for name, x in pairs if x is not None and name in derivative.incoming}):
            return {}
        if plan.emitted:
            like = next(iter(incoming.values()))
            for name in derivative.incoming.keys() - incoming.keys():
                incoming[name] = like.new_zeros(ctx.results[name], dtype=torch_dtype(plan.types.dtype_of(name)))
        else:
            derivative = derivatives.made_for(plan.types, plan.wanted, frozenset(incoming))
        results = {key: (name, kept.pop(key)) for name in plan.outputs if (key := plan.operand_name(name)) in kept}
        results |= {derivative.incoming[name]: (name, x) for name, x in incoming.items()}
        return self._backward.gradients(
            kernels, ctx.record._replace(derivative=derivative, inputs=kept, results=results)
        )

    def _plan(self, library: str, kernel: str, flat: Sequence[Any], wanted: str) -> _Plan:
        options, arrays, named, _ = self.schema.restored(flat, lambda _: 1.0)
        dtypes = [(key, getattr(x, "dtype", None)) for key, x in by_key(self.custom.op, arrays, named).items()]
        if (key := (library, kernel, wanted, repr(options), *dtypes)) in self._plans:
            return self._plans[key]
        checked, keys = self.custom.infer(library, kernel, flat)[1], {*wanted.split()}
        types = getattr(checked, "product", checked).types
        operands = keys & {*types.formula.arrays}
        parts = {*self.custom.op.optional_arrays} - {name for pair in addends.NAMES for name in pair}
        for name in sorted(keys - operands if types.format.a.dtype not in FLOATS else keys & parts):
            raise ArgumentError(
                f"{name.lstrip('_')} needs a gradient, which 8-bit factors and the scales of a weight cannot have."
            )
        store = registry.serve(library, kernel, lambda x: x._store)
        emitted = derivatives.emitted_for(
            types, (x for name in [kernel] * bool(kernel) or store.families for x in store.named(name))
        )
        emitted = None if any(is_scattered(types.formula, name) for name in operands) else emitted
        asked = frozenset(operands | ({SUMS} if keys - operands else set()))
        return self._plans.setdefault(
            key, _Plan(types, asked, emitted or derivatives.made_for(types, asked), bool(emitted))
        )
