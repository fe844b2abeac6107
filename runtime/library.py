"""The public face of the runtime: a set of kernels, and the operations that they serve."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from .core.bundle import Bundle
from .core.errors import ArgumentError, NoKernelError, suggestion
from .frameworks import describe
from .ops import OPERATIONS, Operations
from .planning.ahead import Warming
from .planning.dispatch import Dispatcher
from .planning.plan import Report
from .planning.store import Catalog, KernelStore

RepackPolicy = Literal["allow", "warn", "error"]
_PLANNABLE = [name for name, operation in OPERATIONS.items() if not operation.prepares_weights]


class Library(Operations):
    """Made by `runtime.load` or `codegen.jit`. Any number of threads may share one.

    Each operation's method, such as `gemm`, is defined in its own package under `ops`.
    """

    _call: Callable[..., Any]  # the dispatcher's own method, with no layer in between
    _describe: Callable[..., Any]

    def __init__(
        self,
        catalog: Catalog,
        *,
        compile: bool,
        cache_dir: str | os.PathLike[str] | None,
        repack: str,
        background: bool = False,
        invariant: bool = False,
    ) -> None:
        if repack not in ("allow", "warn", "error"):
            raise ArgumentError(f"repack must be 'allow', 'warn' or 'error', not {repack!r}.")
        self._recipe = catalog, compile, None if cache_dir is None else Path(cache_dir).absolute(), repack
        self._store = KernelStore(*self._recipe[:3], bool(invariant))
        self._dispatcher = Dispatcher(self._store, repack, background)
        self._background = background
        self._call, self._describe, self._name = self._dispatcher.call, describe, None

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

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds a bundle's path, or a JIT's options, and no kernel."""
        return _unpickled, (*self._recipe, self._name, self._background, self._store.invariant)

    def plan(self, op: str, /, *arrays: Any, **options: Any) -> Report:
        """What `op`, an operation or the name of a kernel, would do with these arguments. Nothing is compiled."""
        if op not in _PLANNABLE and op not in self:
            raise NoKernelError(f"no operation or kernel is named {op!r}. {suggestion(str(op), [*_PLANNABLE, *self])}")
        describing = functools.partial(self._dispatcher.call, describe=True)
        planning = self._variant(None, describing)
        report: Report = (getattr(planning, op) if op in _PLANNABLE else planning[op])(*arrays, **options)
        return report

    def preload(self) -> None:
        """Compiles and loads, for the current device, every kernel that it can run."""
        self._store.preload()

    @contextlib.contextmanager
    def warming(self, *, rows: tuple[int, int]) -> Iterator[None]:
        """This thread's calls launch nothing, and give zeros. On leaving, their kernels are compiled and loaded.

        So are those that they would need with any other count of rows, from the first of `rows` to the second.
        """
        if self._is_warming():
            raise ArgumentError("this thread is warming the library already.")
        warming = self._dispatcher.warmings[threading.get_ident()] = Warming(rows)
        try:
            yield
        finally:
            del self._dispatcher.warmings[threading.get_ident()]
        self._store.load_all(warming.kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a built bundle: all of a loaded one, or what a JIT has used so far."""
        self._store.save(Path(path))

    def _is_warming(self) -> bool:
        return threading.get_ident() in self._dispatcher.warmings

    def _variant(self, name: str | None, call: Callable[..., Any]) -> "Library":
        variant = object.__new__(Library)
        variant.__dict__.update(vars(self), _name=name, _call=call)
        return variant


def _unpickled(
    catalog: Catalog,
    compile: bool,
    cache_dir: Path | None,
    repack: str,
    name: str | None,
    background: bool = False,
    invariant: bool = False,
) -> Library:
    library = Library(
        catalog, compile=compile, cache_dir=cache_dir, repack=repack, background=background, invariant=invariant
    )
    return library._variant(name, library._call)


def load(
    path: str | os.PathLike[str],
    *,
    compile: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    repack: RepackPolicy = "allow",
    invariant: bool = False,
) -> Library:
    """Opens a bundle. Each kernel is compiled on first use, unless the bundle has its cubin.

    With `invariant`, a row's bits do not depend on the rest of its batch, nor a query's on whether it is decoded.
    """
    return Library(
        Bundle(Path(path).absolute()), compile=compile, cache_dir=cache_dir, repack=repack, invariant=invariant
    )
