"""Shows how far some long work has come."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

T = TypeVar("T")


def track(items: Iterable[T], doing: str, total: int) -> Iterator[T]:
    """A progress bar, on a terminal."""
    console = rich.console.Console(stderr=True)
    yield from rich.progress.track(
        items, doing, total, console=console, transient=True, disable=not console.is_terminal
    )
