"""The public face of the runtime: a set of kernels, and the operations that they serve."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from .core.bundle import Bundle
from .core.errors import ArgumentError, NoKernelError, suggestion
from .epilogue import SEQUENCE_ARRAYS
from .frameworks import describe
from .ops import OPERATIONS, attention, conv2d, gemm, grouped_gemm, moe, moe_gemm, pack_filter, quantize
from .ops.pack_filter import PackedFilter, Packing
from .ops.weights import unwrap
from .planning.dispatch import Dispatcher
from .planning.options import frozen
from .planning.plan import Report
from .planning.store import Catalog, KernelStore
from .quantized.weight import QuantizedWeight

RepackPolicy = Literal["allow", "warn", "error"]


class Library:
    """Made by `runtime.load` or `codegen.jit`. Any number of threads may share one."""

    def __init__(
        self, catalog: Catalog, *, compile: bool, cache_dir: str | os.PathLike[str] | None, repack: str
    ) -> None:
        if repack not in ("allow", "warn", "error"):
            raise ArgumentError(f"repack must be 'allow', 'warn' or 'error', not {repack!r}.")
        self._store = KernelStore(catalog, compile, None if cache_dir is None else Path(cache_dir).absolute())
        self._dispatcher = Dispatcher(self._store, repack)
        self._call: Callable[..., Any] = self._dispatcher.call
        self._name: str | None = None

    def gemm(
        self,
        a: Any,
        b: Any,
        /,
        *,
        epilogue: str | None = None,
        out_dtype: object = None,
        precision: str | None = None,
        schedule: str | None = None,
        splits: int | None = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """`epilogue(a @ b)` for `[..., M, K]` by `[..., K, N]`. Batch axes broadcast, and any strides will do."""
        b, packing = unwrap(b, "b", named)
        options = (self._name, epilogue, out_dtype, precision, schedule, splits, packing)
        return self._call(gemm, options, (a, b), operands, named, out, stream, sms)

    def grouped_gemm(
        self,
        x: Any,
        w: Any,
        ends: Any,
        /,
        *,
        epilogue: str | None = None,
        out_dtype: object = None,
        precision: str | None = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """Multiplies the rows of `x [T, K]` from `ends[e - 1]` to `ends[e]` by `w[e]`. Any later rows give zeros."""
        w, packing = unwrap(w, "w", named)
        options = (self._name, epilogue, out_dtype, precision, packing)
        return self._call(grouped_gemm, options, (x, w, ends), operands, named, out, stream, sms)

    def moe_gemm(
        self,
        x: Any,
        w: Any,
        experts: Any,
        /,
        *,
        epilogue: str | None = None,
        out_dtype: object = None,
        precision: str | None = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """Multiplies each token `x[t]` by `w[e]` for each `e` in `experts[t]`. An unknown expert gives zeros."""
        w, packing = unwrap(w, "w", named)
        options = (self._name, epilogue, out_dtype, precision, packing)
        return self._call(moe_gemm, options, (x, w, experts), operands, named, out, stream, sms)

    def moe(
        self,
        x: Any,
        w_in: Any,
        w_out: Any,
        experts: Any,
        weights: Any,
        /,
        *,
        activation: str = "silu(gate) * up",
        precision: str | None = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """Each token's sum, over its experts `e`, of its weight times `activation(x @ w_in[e]) @ w_out[e]`."""
        (w_in, first), (w_out, second) = unwrap(w_in, "w_in", named), unwrap(w_out, "w_out", named)
        options, arrays = (None, activation, precision, first, second), (x, w_in, w_out, experts, weights)
        return self._call(moe, options, arrays, operands, named, out, stream, sms)

    def quantize(
        self,
        w: Any,
        /,
        *,
        bits: int = 4,
        group_size: int | None = 128,
        out: QuantizedWeight | None = None,
        stream: object = None,
        sms: int | None = None,
    ) -> QuantizedWeight:
        """Rounds each group of `w [..., K, N]` to `bits` bits between its least and its greatest. It waits for that."""
        return quantize.call(self._dispatcher.call, w, bits, group_size, out, stream, sms)

    def conv2d(
        self,
        x: Any,
        w: Any,
        /,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | str | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str = "nhwc",
        epilogue: str | None = None,
        out_dtype: object = None,
        precision: str | None = None,
        schedule: str | None = None,
        splits: int | None = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """The epilogue of `x [N, H, W, C]` convolved with `w [K, R, S, C / groups]`, or with a packed filter."""
        w, packing = (w.data, w.packing) if isinstance(w, PackedFilter) else (w, None)
        geometry = (frozen(stride), frozen(padding), frozen(dilation), groups, layout, packing)
        options = (self._name, epilogue, out_dtype, precision, schedule, splits, *geometry)
        return self._call(conv2d, options, (x, w), operands, named, out, stream, sms)

    def pack_filter(
        self,
        w: Any,
        /,
        *,
        layout: str = "oihw",
        dtype: object = None,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
    ) -> PackedFilter:
        """Converts and pads a filter once, for any number of calls of `conv2d`."""
        data = self._dispatcher.call(pack_filter, (None, layout, dtype), (w,), None, {}, out, stream, sms)
        return PackedFilter(data, Packing.of(describe(w).shape, layout, describe(data).dtype))

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        /,
        *,
        layout: str = "bhsd",
        out_layout: str | None = None,
        causal: bool | str | None = None,
        scale: float | None = None,
        window: int | Sequence[int | None] | None = None,
        score: str | None = None,
        kv_lengths: Any = None,
        page_table: Any = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_k: Any = None,
        return_lse: bool = False,
        out: Any = None,
        stream: object = None,
        sms: int | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """`softmax(score(scale * q @ k.T)) @ v` for each head. A named kernel's config gives `causal` its default."""
        for name, array in zip(SEQUENCE_ARRAYS, (kv_lengths, page_table, cu_seqlens_q, cu_seqlens_k), strict=True):
            if array is not None:
                named[name] = array
        options = (self._name, layout, out_layout, causal, scale, frozen(window), score, return_lse)
        return self._call(attention, options, (q, k, v), operands, named, out, stream, sms)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """One kernel, or the family of a sweep, as a function with its operation's arguments."""
        kernels = self._store.named(name)
        if not kernels:
            raise NoKernelError(f"no kernel is named {name!r}. {suggestion(str(name), self)}")
        method: Callable[..., Any] = getattr(self._variant(name, self._call), kernels[0].op)
        return method

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.families)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._store.named(name))

    def plan(self, op: str, /, *arrays: Any, **options: Any) -> Report:
        """What `op`, an operation or the name of a kernel, would do with these arguments. Nothing is compiled."""
        if op not in OPERATIONS and op not in self:
            raise NoKernelError(f"no operation or kernel is named {op!r}. {suggestion(str(op), [*OPERATIONS, *self])}")
        describing = functools.partial(self._dispatcher.call, describe=True)
        planning = self._variant(None, describing)
        report: Report = (getattr(planning, op) if op in OPERATIONS else planning[op])(*arrays, **options)
        return report

    def preload(self) -> None:
        """Compiles and loads, for the current device, every kernel that it can run."""
        self._store.preload()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a built bundle: all of a loaded one, or what a JIT has used so far."""
        self._store.save(Path(path))

    def _variant(self, name: str | None, call: Callable[..., Any]) -> "Library":
        variant = object.__new__(Library)
        variant.__dict__.update(vars(self), _name=name, _call=call)
        return variant


def load(
    path: str | os.PathLike[str],
    *,
    compile: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    repack: RepackPolicy = "allow",
) -> Library:
    """Opens a bundle. Each kernel is compiled on first use, unless the bundle has its cubin."""
    return Library(Bundle(Path(path).absolute()), compile=compile, cache_dir=cache_dir, repack=repack)
