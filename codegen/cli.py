"""The `codegen` command. It exits with 0 on success, 1 when a check fails and 2 for bad input."""

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from cutlass_codegen import runtime

from .commands import bench, build, cache, config, doctor, emit, explain, export, profile, tune, verify
from .errors import CheckError
from .processes import exiting_on_signals

app = typer.Typer(
    help="CUTLASS kernels from a YAML file, compiled by NVRTC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    config.init,
    emit.emit,
    build.build,
    explain.explain,
    verify.verify,
    bench.bench,
    profile.profile,
    tune.tune,
    export.export,
    cache.cache,
    config.schema,
    doctor.doctor,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("cutlass-codegen"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with exiting_on_signals():
            app(arguments, prog_name="codegen")
    except (runtime.Error, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(message, file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckError | runtime.CompileError) else 2)
