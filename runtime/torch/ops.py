"""Each operation as a custom op, so that `torch.compile` needs no graph break."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import epilogue
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import sha256
from ..dtypes import KNOWN_DTYPES, dtype_name
from ..frameworks import describe
from ..frameworks.torch import is_recording
from ..library import Library
from ..ops import OPERATIONS, Operations
from ..planning.dispatch import given_outputs, merged
from ..planning.operation import Operation
from ..planning.plan import call_of
from ..planning.views import Layout
from ..product.outputs import result_type
from ..product.spec import types_of
from . import registry
from .schemas import Arguments, Schema

_FAKE = torch._subclasses.FakeTensor
# The named tuples of epilogues. torch.compile can make an instance only of a class that it can look up by a name.
_RESULT_TYPES = types.SimpleNamespace(plain=None)
_HOME = __name__.removesuffix(".torch.ops")
# A vendored copy has its own ops.
_NAMESPACE = "cutlass_codegen" if _HOME == "cutlass_codegen.runtime" else _HOME.replace(".", "_")


class _CustomOps:
    """An operation's custom ops: `new` returns new results, and `into` writes into the caller's.

    torch cannot compile one that does both. So where a caller gives only some outputs, `rest` allocates the others.
    """

    def __init__(self, op: Operation) -> None:
        self._op, self.schema = op, Schema(op)
        start, define = f"(str library, str kernel, {self.schema.parameters}", torch.library.custom_op
        name = f"{_NAMESPACE}::{op.name}"
        self.new = define(name, self._run, mutates_args=(), schema=f"{start}) -> Tensor[]")
        self.new.register_fake(lambda *arguments: self._rest(*arguments, [], ""))
        schema = f"{start}, Tensor(a!)[] out, str outputs) -> ()"
        self.into = define(f"{name}_into", self._run_into, mutates_args=("out",), schema=schema)
        self.into.register_fake(lambda *arguments: None)
        schema = f"{start}, Tensor[] out, str outputs) -> Tensor[]"
        self.rest = define(f"{name}_rest", self._rest, mutates_args=(), schema=schema)
        self.rest.register_fake(self._rest)

    def _run(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        if not self._op.prepares_weights:
            return self._launch(library, kernel, flat, None)
        # Their padding is never written, and a custom op must give the same bytes each time.
        results = [x.zero_() for x in self._rest(library, kernel, *flat, [], "")]
        return self._launch(library, kernel, flat, dict(zip(self._op.outputs, results, strict=True)))

    def _run_into(self, library: str, kernel: str, *flat: Any) -> None:
        self._launch(library, kernel, flat[:-2], dict(zip(flat[-1].split(), flat[-2], strict=True)))

    def _launch(self, library: str, kernel: str, flat: Sequence[Any], out: Any) -> list[Any]:
        options, arrays, named, sms = self.schema.restored(flat)
        with torch.no_grad():
            call = self._op, kernel or None, options, arrays, None, named, out, None, sms
            out = registry.serve(library, kernel, lambda x: x._call(*call))
        return [out] if isinstance(out, torch.Tensor) else list(out)

    def _rest(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        """The results that are not given, from the operation's own `infer`, on sizes that may be symbolic."""
        (options, arrays, named, _), op, outs = self.schema.restored(flat[:-2], lambda _: 1.0), self._op, flat[-2]
        layouts = [_layout(x) if isinstance(x, torch.Tensor) else None for x in (*arrays, *named.values(), *outs)]
        kernels = registry.serve(library, kernel, lambda x: x._store.named(kernel)) if kernel else ()
        names, inputs = (*op.arrays, *named, *flat[-1].split()), len(layouts) - len(outs)
        op.infer(call := call_of(op, options, names, layouts, inputs, kernel or None, kernels))
        call.check_outputs()
        return [
            arrays[0].new_empty_strided(x.shape, x.strides, dtype=getattr(torch, KNOWN_DTYPES[x.dtype].array_name))
            for x in call.outputs[len(outs) :]
        ]


def _layout(tensor: Any) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype), 0, 0)


_CUSTOM_OPS = {name: _CustomOps(op) for name, op in OPERATIONS.items()}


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
        if not _is_traced(arrays[0]):  # where torch's dispatcher would only cost time
            return self.library._call(op, name, options, arrays, operands, named, out, stream, sms)
        if stream is not None:
            raise ArgumentError("under torch.compile, or any other tracer, there is no stream=.")
        if out is not None and torch.jit.is_tracing():
            raise ArgumentError("torch.jit.trace would drop a call that has out=. Leave it out, or use torch.export.")
        named = named if operands is None else merged(operands, named)
        for value in (*arrays, *named.values()):
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise ArgumentError(
                    "an input needs a gradient, and these kernels have no autograd. Use torch.no_grad()."
                )

        custom = _CUSTOM_OPS[op.name]
        flat = self._key, name or "", *custom.schema.flattened(Arguments(options, arrays, named, sms))
        source = options.epilogue if "epilogue" in op.options._fields else ""
        kind = getattr(_RESULT_TYPES, _result_type(self._key, name, source if isinstance(source, str | None) else ""))
        if out is None:
            results = custom.new(*flat)
        else:
            given, outs = (("out",), (out,)) if isinstance(out, torch.Tensor) else given_outputs(op, out)
            outputs, wanted = dict(zip(given, outs, strict=True)), kind._fields if kind else given
            if missing := [x for x in wanted if x not in outputs]:
                outputs.update(zip(missing, custom.rest(*flat, list(outs), " ".join(given)), strict=True))
            custom.into(*flat, list(outputs.values()), " ".join(outputs))
            results = [outputs[x] for x in wanted]
        return kind(*results) if kind else results[0] if len(results) == 1 else tuple(results)

    def _describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        if not _is_traced(array):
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
    if not formula.named_outputs:
        return "plain"
    name = "of_" + sha256(" ".join(formula.outputs).encode())[:16]
    vars(_RESULT_TYPES).setdefault(name, result_type(tuple(formula.outputs)))
    return name


def _is_traced(array: Any) -> bool:
    return bool(torch.compiler.is_compiling() or is_recording() or isinstance(array, _FAKE))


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
