"""A library whose calls torch can trace and differentiate."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import epilogue
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import sha256
from ..dtypes import dtype_name
from ..frameworks import describe
from ..library import Library
from ..ops import Operations
from ..planning.dispatch import given_outputs, merged
from ..planning.operation import Operation
from ..product.outputs import result_type
from ..product.spec import types_of
from . import registry
from .backward import BACKWARD, COMPOSED
from .custom_ops import CUSTOM_OPS, is_traced
from .schemas import Arguments
from .training import wanted_in

# The named tuples of epilogues. torch.compile can make an instance only of a class that it can look up by a name.
_RESULT_TYPES = types.SimpleNamespace(plain=None)


class Wrapped(Operations):
    """Has a library's operations and named kernels, with the same arguments."""

    _name: str | None

    def __init__(self, library: Library) -> None:
        self.library, self._name, self._key, store = library, None, registry.register(library), library._store
        self._named = {name: getattr(self._variant(name), store.named(name)[0].op) for name in store.names}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = self._named[name] if name in self._named else self.library[name]
        return function

    def __deepcopy__(self, memo: object) -> "Wrapped":
        """A copy of a model shares its kernels."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.library, self._name)

    def warming(self, *, rows: tuple[int, int]) -> contextlib.AbstractContextManager[None]:
        return self.library.warming(rows=rows)

    def _variant(self, name: str) -> "Wrapped":
        variant = object.__new__(Wrapped)
        variant.__dict__.update(vars(self), _name=name)
        return variant

    def _call(
        self,
        op: Operation,
        name: str | None,
        options: Any,
        arrays: tuple[Any, ...],
        operands: Mapping[str, Any] | None,
        named: dict[str, Any],
        out: Any,
        stream: object,
        sms: int | None,
    ) -> Any:
        if isinstance(arrays[0], torch.fx.Proxy):
            raise ArgumentTypeError("torch.fx.symbolic_trace cannot follow our kernels. Use make_fx or torch.export.")
        named = named if operands is None else merged(operands, named)
        wanted = wanted_in(op, arrays, named) if torch.is_grad_enabled() else ""
        if wanted:
            _check_differentiable(op, wanted, out, stream)
            if op.name in COMPOSED:
                return COMPOSED[op.name](self, options, arrays, named, sms)
        elif not is_traced(arrays[0]):  # where torch's dispatcher would only cost time
            return self.library._call(op, name, options, arrays, None, named, out, stream, sms)
        if stream is not None:
            raise ArgumentError("under torch.compile, or any other tracer, there is no stream=.")
        if out is not None and torch.jit.is_tracing():
            raise ArgumentError("torch.jit.trace would drop a call that has out=. Leave it out, or use torch.export.")

        custom = CUSTOM_OPS[op.name]
        flat = self._key, name or "", *custom.schema.flattened(Arguments(options, arrays, named, sms))
        source = options.epilogue if "epilogue" in op.options._fields else ""
        source = source if isinstance(source, str | None) else ""
        kind = getattr(
            _RESULT_TYPES, _named(op.results(options)) if op.results else _result_type(self._key, name, source)
        )
        if wanted:
            results = _TRAINING[op.name].op(*flat, wanted)
            results = results[: len(kind._fields) if kind else 1 + getattr(options, "return_lse", 0)]
        elif out is None:
            results = custom.new(*flat)
        else:
            given, outs = (("out",), (out,)) if isinstance(out, torch.Tensor) else given_outputs(op, out)
            outputs, returned = dict(zip(given, outs, strict=True)), kind._fields if kind else given
            if missing := [x for x in returned if x not in outputs]:
                outputs.update(zip(missing, custom.rest(*flat, list(outs), " ".join(given)), strict=True))
            custom.into(*flat, list(outputs.values()), " ".join(outputs))
            results = [outputs[x] for x in returned]
        return kind(*results) if kind else results[0] if len(results) == 1 else tuple(results)

    def _draw_seed(self, like: Any) -> Any:
        """From torch's generator, so `manual_seed`, checkpointing and CUDA graphs treat it as torch's own dropout."""
        return torch.randint(2**62, (1,), device=like.device) if isinstance(like, torch.Tensor) else None

    def _describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        if not is_traced(array):
            return describe(array)
        shape = map(int, array.shape) if torch.jit.is_tracing() else array.shape  # its sizes are tensors
        return tuple(shape), dtype_name(array.dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _result_type(library: str, kernel: str | None, source: str | None) -> str:
    """Its name in `_RESULT_TYPES`. If the epilogue has a fault, the custom op will say which."""
    if source is None and kernel:
        source = registry.serve(library, kernel, lambda x: types_of(x._store.named(kernel)[0]).epilogue)
    try:
        formula = epilogue.parse(source, epilogue.ANY)
    except ArgumentError:
        return "plain"
    return str(_named(tuple(formula.outputs))) if formula.named_outputs else "plain"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _named(fields: tuple[str, ...]) -> str:
    name = "of_" + sha256(" ".join(fields).encode())[:16]
    vars(_RESULT_TYPES).setdefault(name, result_type(fields))
    return name


def _check_differentiable(op: Operation, wanted: str, out: Any, stream: object) -> None:
    needs = f"{wanted.split()[0].lstrip('_')} needs a gradient"
    if op.name not in _TRAINING and op.name not in COMPOSED:
        raise ArgumentError(f"{needs}, and {op.name} has no autograd. Use torch.no_grad() or .detach().")
    if out is not None or stream is not None:
        raise ArgumentError(f"{needs}, and autograd cannot follow {'stream' if out is None else 'out'}=.")


def _unpickled(library: Library, name: str | None) -> Wrapped:
    return wrap(library)._variant(name) if name else wrap(library)


def wrap(kernels: Library | Wrapped) -> Wrapped:
    """The library for use under `torch.compile`. Call this outside the compiled function."""
    if not isinstance(kernels, Library | Wrapped):
        raise ArgumentTypeError(
            f"kernels must come from runtime.load or codegen.jit, and is a {type(kernels).__name__}."
        )
    return kernels if isinstance(kernels, Wrapped) else _wrapped(kernels)


_wrapped = functools.cache(Wrapped)
_TRAINING = {name: training(CUSTOM_OPS[name], wrap) for name, training in BACKWARD.items()}
