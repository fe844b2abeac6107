"""Each operation as a custom op, so that `torch.compile` needs no graph break."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import sha256
from ..dtypes import DTYPES, dtype_name
from ..frameworks import describe
from ..library import Library
from ..ops import OPERATIONS, Operations
from ..planning.dispatch import merged
from ..planning.operation import Operation
from ..planning.plan import call_of
from ..planning.views import Layout
from .schemas import Arguments, Schema

_HOME = __name__.removesuffix(".torch.ops")
# A vendored copy has its own ops.
_NAMESPACE = "cutlass_codegen" if _HOME == "cutlass_codegen.runtime" else _HOME.replace(".", "_")

_libraries: dict[str, Library] = {}  # a compiled graph may outlive its wrapper


class _CustomOps:
    """An operation's two custom ops: one returns new results, and the other writes into the caller's."""

    def __init__(self, op: Operation) -> None:
        self._op, self.schema = op, Schema(op)
        start, define = f"(str library, str kernel, {self.schema.parameters}", torch.library.custom_op
        name = f"{_NAMESPACE}::{op.name}"
        self.new = define(name, self._run, mutates_args=(), schema=f"{start}) -> Tensor[]")
        self.new.register_fake(self._empty_results)
        self.into = define(
            f"{name}_into", self._run_into, mutates_args=("out",), schema=f"{start}, Tensor(a!)[] out) -> ()"
        )
        self.into.register_fake(lambda *arguments: None)

    def _run(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        if not self._op.prepares_weights:
            return self._launch(library, kernel, flat, None)
        # Their padding is never written, and a custom op must give the same bytes each time.
        results = [x.zero_() for x in self._empty_results(library, kernel, *flat)]
        return self._launch(library, kernel, flat, results)

    def _run_into(self, library: str, kernel: str, *flat: Any) -> None:
        self._launch(library, kernel, flat[:-1], flat[-1])

    def _launch(self, library: str, kernel: str, flat: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
        (options, arrays, named, sms), out = self.schema.restored(flat), outs and (outs if len(outs) > 1 else outs[0])
        with torch.no_grad():
            out = _libraries[library]._call(self._op, kernel or None, options, arrays, None, named, out, None, sms)
        return [out] if isinstance(out, torch.Tensor) else list(out)

    def _empty_results(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        """From the operation's own `infer`, on sizes that may be symbolic."""
        (options, arrays, named, _), op = self.schema.restored(flat), self._op
        layouts = [_layout(x) if isinstance(x, torch.Tensor) else None for x in (*arrays, *named.values())]
        kernels = _libraries[library]._store.named(kernel)
        op.infer(call := call_of(op, options, (*op.arrays, *named), layouts, len(layouts), kernel or None, kernels))
        dtypes = [getattr(torch, DTYPES[view.dtype].array_name) for view in call.outputs]
        return [
            arrays[0].new_empty_strided(x.shape, x.strides, dtype=y) for x, y in zip(call.outputs, dtypes, strict=True)
        ]


def _layout(tensor: Any) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype), 0, 0)


_CUSTOM_OPS = {name: _CustomOps(op) for name, op in OPERATIONS.items()}


class Wrapped(Operations):
    """Has a library's operations and named kernels, with the same arguments."""

    _name: str | None

    def __init__(self, library: Library) -> None:
        self.library, self._name = library, None
        named = {name: library._store.named(name) for name in library._store.names}
        # torch keeps compiled graphs on disk, and a named kernel's spec decides the shape of its result.
        specs = sha256(repr([(name, [x.spec for x in kernels]) for name, kernels in named.items()]).encode())
        self._key = f"{len(_libraries)}_{specs[:12]}"
        _libraries[self._key] = library
        self._named = {name: getattr(self._variant(name), kernels[0].op) for name, kernels in named.items()}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = self._named[name] if name in self._named else self.library[name]
        return function

    def __deepcopy__(self, memo: object) -> "Wrapped":
        """A copy of a model shares its kernels."""
        return self

    def _variant(self, name: str) -> "Wrapped":
        variant = copy.copy(self)
        variant._name = name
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
        if not torch.compiler.is_compiling():  # where torch's dispatcher would only cost time
            return self.library._call(op, name, options, arrays, operands, named, out, stream, sms)
        if stream is not None:
            raise ArgumentError("under torch.compile there is no stream=.")
        named = named if operands is None else merged(operands, named)
        for value in (*arrays, *named.values()):
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise ArgumentError(
                    "an input needs a gradient, and these kernels have no autograd. Use torch.no_grad()."
                )

        custom = _CUSTOM_OPS[op.name]
        flat = self._key, name or "", *custom.schema.flattened(Arguments(options, arrays, named, sms))
        if out is None:
            results = custom.new(*flat)
            return results[0] if len(results) == 1 else tuple(results)
        custom.into(*flat, [out] if isinstance(out, torch.Tensor) else list(out))
        return out

    def _describe(self, array: Any) -> tuple[tuple[int, ...], str]:
        if torch.compiler.is_compiling():
            return tuple(array.shape), dtype_name(array.dtype)
        return describe(array)


def wrap(kernels: Library | Wrapped) -> Wrapped:
    """The library for use under `torch.compile`. Call this outside the compiled function."""
    if not isinstance(kernels, Library | Wrapped):
        raise ArgumentTypeError(
            f"kernels must come from runtime.load or codegen.jit, and is a {type(kernels).__name__}."
        )
    return kernels if isinstance(kernels, Wrapped) else _wrapped(kernels)


_wrapped = functools.cache(Wrapped)
