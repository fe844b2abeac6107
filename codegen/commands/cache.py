"""`codegen cache`."""

from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.compile import eviction
from cutlass_codegen.runtime.compile.cache import ENVIRONMENT, default_folder

from ..errors import UsageError


def cache(
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="Default: the usual one.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove its kernels, and no other file.")] = False,
) -> None:
    """Show the compile cache's size, or clear it."""
    if folder and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    if not (folder := folder or default_folder()):
        raise UsageError(f"there is no home folder, and so no cache. Set {ENVIRONMENT}.")
    limit = eviction.limit()
    if clear:
        print(f"Removed {_summary([x for x in eviction.entries(folder) if eviction.remove(folder, x)])}.")
    print(f"{folder} holds {_summary(eviction.entries(folder))}. Its limit is {limit // 10**6:,} MB.")


def _summary(entries: list[eviction.Entry]) -> str:
    kernels = sum(f"{entry.key}.cubin" in entry.files for entry in entries)
    return f"{kernels:,} kernel{'s' * (kernels != 1)} in {sum(entry.size for entry in entries) / 1e6:,.1f} MB"
