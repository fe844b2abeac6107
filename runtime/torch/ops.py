"""Each method of a library as a custom op, so that `torch.compile` needs no graph break."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import sha256
from ..dtypes import dtype_name
from ..library import Library
from ..ops.pack_filter import PackedFilter, Packing
from ..ops.quantize import TERMS
from ..quantized.layout import Layout
from ..quantized.weight import QuantizedWeight
from . import results
from .flat import flatten, restore

METHODS = ("gemm", "grouped_gemm", "moe_gemm", "moe", "conv2d", "pack_filter", "attention", "quantize")
_SCHEMA = "(str library, str name, str call, Tensor[] tensors, SymInt[] ints, float[] floats) -> Tensor[]"
_HOME = __name__.removesuffix(".torch.ops")
_NAMESPACE = (
    "cutlass_codegen" if _HOME == "cutlass_codegen.runtime" else _HOME.replace(".", "_")
)  # a vendored copy has its own ops

_libraries: dict[str, Library] = {}  # a compiled graph may outlive its wrapper


def _define(method: str) -> Any:
    def prepare(library: str, name: str, call: str, *lists: Any) -> tuple[Any, dict[str, Any], list[Any]]:
        arrays, options = restore(call, *lists)
        named = [kernel.spec for kernel in _libraries[library]._store.named(name)]
        return arrays, options, getattr(results, method)(named, *arrays, **options)

    def run(library: str, name: str, *call: Any) -> list[Any]:
        arrays, options, outs = prepare(library, name, *call)
        out = outs[0] if len(outs) == 1 else tuple(outs)
        if method == "quantize":
            out = _weight(outs, *arrays, **options)
        with torch.no_grad():
            (_libraries[library][name] if name else getattr(_libraries[library], method))(*arrays, out=out, **options)
        return outs

    op = torch.library.custom_op(f"{_NAMESPACE}::{method}", run, mutates_args=(), schema=_SCHEMA)
    op.register_fake(lambda *arguments: prepare(*arguments)[2])
    return op


_OPS = {method: _define(method) for method in METHODS}


def _weight(arrays: Any, w: Any, bits: int = 4, group_size: int | None = 128, **_: Any) -> QuantizedWeight:
    return QuantizedWeight(arrays[0], arrays[1], None, Layout(tuple(w.shape), bits, group_size, TERMS))


class _Method:
    def __init__(self, key: str, name: str, method: str) -> None:
        self._key, self._name, self._method = key, name, method
        self._direct = _libraries[key][name] if name else getattr(_libraries[key], method)

    def __call__(self, *arrays: Any, out: Any = None, **options: Any) -> Any:
        if not torch.compiler.is_compiling():  # where the dispatcher would only cost time
            return self._direct(*arrays, out=out, **options)
        if options.get("stream") is not None or isinstance(out, QuantizedWeight):
            raise ArgumentError("under torch.compile there is no stream=, and quantize has no out=.")
        if isinstance(out, torch.Tensor) and self._method in ("gemm", "grouped_gemm", "moe_gemm", "conv2d"):
            options["out_dtype"] = options.get("out_dtype") or out.dtype
        lists: tuple[list[Any], ...] = ([], [], [])  # of tensors, ints and floats
        call = flatten((arrays, options), *lists)
        if torch.is_grad_enabled() and any([x.requires_grad for x in lists[0]]):  # noqa: C419
            raise ArgumentError("an input needs a gradient, and these kernels have no autograd. Use torch.no_grad().")
        outs = _OPS[self._method](self._key, self._name, call, *lists)
        if out is not None:
            outs = [x.copy_(y) for x, y in zip((out,) if isinstance(out, torch.Tensor) else out, outs, strict=True)]
        if self._method == "quantize":
            return _weight(outs, *arrays, **options)
        if self._method == "pack_filter":
            packing = Packing.of(arrays[0].shape, options.get("layout", "oihw"), dtype_name(outs[0].dtype))
            return PackedFilter(outs[0], packing)
        return outs[0] if len(outs) == 1 else tuple(outs)


class Wrapped:
    """Has a library's operations and named kernels, with the same arguments."""

    gemm: Callable[..., Any]
    grouped_gemm: Callable[..., Any]
    moe_gemm: Callable[..., Any]
    moe: Callable[..., Any]
    conv2d: Callable[..., Any]
    pack_filter: Callable[..., Any]
    attention: Callable[..., Any]
    quantize: Callable[..., Any]

    def __init__(self, library: Library) -> None:
        self.library = library
        named = {name: library._store.named(name) for name in library._store.names}
        # torch keeps compiled graphs on disk, and a named kernel's spec decides the shape of its result.
        specs = sha256(repr([(name, [x.spec for x in kernels]) for name, kernels in named.items()]).encode())
        _libraries[key := f"{len(_libraries)}_{specs[:12]}"] = library
        vars(self).update({method: _Method(key, "", method) for method in METHODS})
        self._named = {name: _Method(key, name, kernels[0].op) for name, kernels in named.items()}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._named[name] if name in self._named else self.library[name]

    def __deepcopy__(self, memo: object) -> "Wrapped":
        """A copy of a model shares its kernels."""
        return self


def wrap(kernels: Library | Wrapped) -> Wrapped:
    """The library for use under `torch.compile`. Call this outside the compiled function."""
    if not isinstance(kernels, Library | Wrapped):
        raise ArgumentTypeError(
            f"kernels must come from runtime.load or codegen.jit, and is a {type(kernels).__name__}."
        )
    return kernels if isinstance(kernels, Wrapped) else _wrapped(kernels)


_wrapped = functools.cache(Wrapped)
