"""What `codegen tune` has measured, as a kernel's spec holds it. It overrides the cost model on near shapes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core import manifest
from ..core.manifest import Kernel
from ..tracing import opaque

REACH = 1.2  # the most by which any size of a problem may differ from one that was tuned
MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class Win:
    gpu: str
    sizes: tuple[int, ...]  # as the operation's plan reports them
    schedule: str | None
    splits: int | None


class Nearest(NamedTuple):
    kernel: Kernel | None
    win: Win | None  # a schedule suits one count of tiles, so only the very same problem gets this


class Wins:
    """The problems that some kernels won on one GPU."""

    def __init__(self, kernels: Sequence[Kernel], gpu: str) -> None:
        self._wins = [(kernel, win) for kernel in kernels for win in _wins_of(kernel) if win.gpu == gpu]
        self._cached_around = functools.lru_cache(maxsize=1024)(self._around)
        self.nearest = opaque(self._nearest) if self._wins else lambda sizes: Nearest(None, None)

    def _nearest(self, sizes: tuple[int, ...]) -> Nearest:
        found, least = Nearest(None, None), float("inf")
        for kernel, win in self._cached_around(tuple(map(int.bit_length, sizes))):
            distance = max(
                [(x or 1) / (y or 1) if x > y else (y or 1) / (x or 1) for x, y in zip(win.sizes, sizes, strict=True)]
            )
            if distance <= REACH and distance < least:
                found, least = Nearest(kernel, win if win.sizes == sizes else None), distance
        return found

    def _around(self, lengths: tuple[int, ...]) -> list[tuple[Kernel, Win]]:
        """The few that can be in reach of sizes with these numbers of bits."""
        return [
            (kernel, win)
            for kernel, win in self._wins
            if len(win.sizes) == len(lengths)
            and all(abs(size.bit_length() - length) <= 1 for size, length in zip(win.sizes, lengths, strict=True))
        ]


def _wins_of(kernel: Kernel) -> tuple[Win, ...]:
    wins = manifest.decode(tuple[Win, ...], kernel.spec.get("tuned", ()), f"the manifest's kernel '{kernel.name}'")
    if not all(0 <= size <= MAX_SIZE for win in wins for size in win.sizes):
        raise manifest.damaged(kernel)
    return wins
