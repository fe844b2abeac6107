"""Two ways to keep compiles out of a service's calls: all of them beforehand, or each in the background."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.driver import Device
from ..core.errors import ArgumentError, Error, log
from ..core.manifest import Kernel
from ..integers import is_whole
from ..tracing import fixed, opaque
from .select import Selection, Selector
from .store import KernelStore

MAX_ROWS = 2**31


class Warming:
    """Collects the kernels that some calls would need, at any count of rows in a range."""

    def __init__(self, rows: Any) -> None:
        pair = isinstance(rows, (tuple, list)) and len(rows) == 2
        if not (pair and is_whole(rows[0], 1) and is_whole(rows[1], rows[0], MAX_ROWS)):
            raise ArgumentError(
                f"rows must be the least and the most, from 1 to 2^31, such as (1, 8192), not {rows!r}."
            )
        self._rows = range(int(rows[0]), int(rows[1]) + 1)
        self._seen: set[Hashable] = set()
        self.kernels: set[tuple[Kernel, Device]] = set()

    def review(self, selector: Selector, problem: Hashable, selection: Selection) -> Selection:
        if (key := (selector.request, selector.device, *selector.kernels, problem)) not in self._seen:
            self._seen.add(key)
            self.kernels |= {(x, selector.device) for x in selector.for_rows(problem, self._rows)}
        return selection


class Background:
    """While a chosen kernel compiles, one that has been compiled stands in for it."""

    def __init__(self, store: KernelStore, finished: Callable[[], None]) -> None:
        """`finished` is called after each compile, on another thread."""
        self._store, self._finished = store, finished
        self._worker, self._lock = ThreadPoolExecutor(1, "cutlass-codegen"), threading.Lock()
        self._done: dict[Kernel, bool] = {}  # for those that have been started

    def review(self, selector: Selector, problem: Hashable, selection: Selection) -> Selection:
        wanted = selection.kernel
        if self._done.get(wanted) or (wanted not in self._done and self._store.has_binary(wanted)):
            return selection
        ready = [x for x in selector.kernels if self._store.has_binary(x, on_disk=False)]
        other = opaque(lambda x: selector.quickest(x, ready) or selection)(problem)
        if (kernel := fixed(other.kernel)) == wanted:
            return selection
        with self._lock:
            if wanted not in self._done:
                self._done[wanted] = False
                try:
                    self._worker.submit(self._compile, wanted)
                except RuntimeError:  # the main thread has ended, and with it every executor
                    self._done[wanted] = True
                    return selection
        return Selection(kernel, other.us, selection.sizes)

    def _compile(self, kernel: Kernel) -> None:
        """After a failure, the next call that chooses the kernel compiles it itself, and raises."""
        try:
            self._store.binary(kernel)
        except Error as error:
            log.warning("%s", error)
        finally:
            self._done[kernel] = True
            self._finished()
