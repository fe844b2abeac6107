"""The `codegen` command. It exits with 0 on success, 1 when a check fails and 2 for bad input."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated

import typer

from cutlass_codegen import runtime

from .errors import CheckError
from .processes import exiting_on_signals

_MODULES = {  # of each command
    "init": "config",
    **{name: name for name in ("emit", "build", "explain", "verify", "bench", "profile", "tune", "export", "cache")},
    "schema": "config",
    "doctor": "doctor",
}


def application(first_argument: str = "") -> typer.Typer:
    """With only the command that is named, if one is. Importing them all takes a third as long as a compile."""
    app = typer.Typer(
        help="CUTLASS kernels from a YAML file, compiled by NVRTC.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in [first_argument] if first_argument in _MODULES else _MODULES:
        app.command()(getattr(import_module(f"cutlass_codegen.commands.{_MODULES[name]}"), name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("cutlass-codegen"))
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    first, *_ = (sys.argv[1:] if arguments is None else arguments) or [""]
    try:
        with exiting_on_signals():
            application(first)(arguments, prog_name="codegen")
    except (runtime.Error, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(message, file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckError | runtime.CompileError) else 2)
