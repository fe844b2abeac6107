"""The libraries that have been wrapped. A graph names one by a key, and may outlive its wrapper, or its process."""

from collections.abc import Callable
from typing import TypeVar

from ..core.errors import NoKernelError
from ..core.manifest import sha256
from ..library import Library

T = TypeVar("T")

_libraries: dict[str, Library] = {}


def register(library: Library) -> str:
    """The key is the library's place in this process, and a digest of its named kernels.

    torch keeps compiled graphs on disk, and a named kernel's spec decides the shape of its result.
    """
    store = library._store
    specs = sha256(repr([(name, [x.spec for x in store.named(name)]) for name in store.names]).encode())
    _libraries[key := f"{len(_libraries)}_{specs[:12]}"] = library
    return key


def serve(key: str, kernel: str, call: Callable[[Library], T]) -> T:
    """Makes a graph's call. If the graph comes from another process, any library that has the same kernels will do.

    A call that names no kernel means the same to every library, so it goes to the first that can serve it.
    """
    if key in _libraries:
        return call(_libraries[key])
    alike = [library for own, library in _libraries.items() if own.partition("_")[2] == key.partition("_")[2]]
    wanted = f"the bundle that has '{kernel}'" if kernel else "a library"
    failure = NoKernelError(f"this program was exported with our kernels. Call runtime.torch.wrap on {wanted} first.")
    for library in alike if kernel else dict.fromkeys([*alike, *_libraries.values()]):
        try:
            return call(library)
        except NoKernelError as error:
            failure = error
    raise failure
