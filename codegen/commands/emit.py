"""`codegen emit`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.compile import bundle_writer
from cutlass_codegen.runtime.core.archs import HOPPER

from ..config import loader
from ..emit import bundle_files
from ..errors import CheckError, UsageError
from .common import ConfigOption


def emit(
    config: ConfigOption = Path("tiles.yaml"),
    out: Annotated[Path, typer.Option("--out", "-o", help="The bundle's folder.")] = Path("generated"),
    check: Annotated[bool, typer.Option("--check", help="Write nothing; fail if the bundle is stale.")] = False,
) -> None:
    """Write a bundle: sources, headers and a manifest."""
    loaded = loader.load(config)
    for line in (*loaded.skipped, *loaded.doubts()):
        print(line, file=sys.stderr)
    if {design.kernel.arch for design in loaded.designs} & {"sm_90", HOPPER} == {"sm_90"}:
        print(f"sm_90 gets the portable kernels. For Hopper's faster ones, write arch: {HOPPER}.", file=sys.stderr)
    for header in loaded.headers.values():
        if header.resolve().is_relative_to((out / "include").resolve()):
            raise UsageError(
                f"{header} is your own, and {out / 'include'} would be the bundle's. Choose another --out."
            )
    files = bundle_files(loaded.designs)
    if check:
        if stale := bundle_writer.stale(out, files):
            listed = ", ".join(stale[:8]) + ", ..." * (len(stale) > 8)
            command = shlex.join(["codegen", "emit", "--config", str(config), "--out", str(out)])
            raise CheckError(f"{out} is stale ({listed}). Run `{command}`.")
        print(f"{out} is up to date.")
        return
    for kept in bundle_writer.write(out, files):
        print(f"A generated file had been edited. The edited one is kept as {kept}.", file=sys.stderr)
    skipped = f", and skipped {len(loaded.skipped):,}" * bool(loaded.skipped)
    print(f"Wrote {len(loaded.designs):,} kernel{'s' * (len(loaded.designs) != 1)} to {out}{skipped}.")
