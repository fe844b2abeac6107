"""What `codegen tune` has measured, as a kernel's spec holds it. It overrides the cost model on near shapes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..core import manifest
from ..core.manifest import Kernel
from ..schedule import Choice, choice_of

REACH = 1.2  # the most by which any size of a problem may differ from one that was tuned
MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class Win:
    gpu: str
    sizes: tuple[int, ...]  # as the operation's plan reports them
    schedule: str | None
    splits: int | None


@functools.lru_cache(maxsize=65536)
def _wins(kernel: Kernel) -> tuple[Win, ...]:
    wins = manifest.decode(tuple[Win, ...], kernel.spec.get("tuned", ()), f"the manifest's kernel '{kernel.name}'")
    if not all(0 <= size <= MAX_SIZE for win in wins for size in win.sizes):
        raise manifest.damaged(kernel)
    return wins


def nearest(kernels: Sequence[Kernel], gpu: str, sizes: tuple[int, ...]) -> tuple[Kernel, Choice | None] | None:
    """A schedule suits one count of tiles, so only the very same problem gets it."""

    def distance(win: Win) -> float:
        return max(max(x, y, 1) / max(min(x, y), 1) for x, y in zip(win.sizes, sizes, strict=True))

    found = [(kernel, x) for kernel in kernels for x in _wins(kernel) if (x.gpu, len(x.sizes)) == (gpu, len(sizes))]
    kernel, win = min(found, key=lambda pair: distance(pair[1]), default=(None, None))
    if kernel is None or win is None or distance(win) > REACH:
        return None
    return kernel, choice_of(win.schedule, win.splits) if win.sizes == sizes and (win.schedule or win.splits) else None
