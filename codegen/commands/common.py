"""Arguments and output that several commands share."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import rich.console
import rich.progress
import rich.table
import typer

from cutlass_codegen.runtime.core.program import Program

from ..build import Outcome, compile_all
from ..errors import UsageError
from ..progress import track

BundleArgument = Annotated[Path, typer.Argument(metavar="[BUNDLE]", help="A folder that `emit` wrote.")]
ConfigOption = Annotated[Path, typer.Option("--config", "-c", help="The config to read.")]
SHAPE_HELP = (
    "MxNxK or MxNxKxBATCH for a GEMM, where N counts B's columns; or the keys of a config's shapes, as in"
    " batch=2,heads=8,queries=3328,keys=4096."
)
ShapesOption = Annotated[list[str] | None, typer.Option("--shape", help=f"{SHAPE_HELP} May be repeated.")]
KernelsOption = Annotated[list[str] | None, typer.Option("--kernel", help="A kernel or family. May be repeated.")]
JobsOption = Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="The default is one for each core.")]
SmsOption = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Of the GPU. The default is a typical card's, such as an H100's 132."),
]
RayOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Ray cluster instead of local processes.")
]


def print_table(headers: Sequence[str], rows: Sequence[Sequence[Any]], title: str | None = None) -> None:
    """Columns whose cells all start with a digit go to the right. Nothing is cut to fit a narrow terminal."""
    table = rich.table.Table(title=title, title_justify="left", box=None, pad_edge=False)
    for column, header in enumerate(headers):
        numeric = column and all(re.fullmatch(r"[0-9.,-]*", str(row[column])) for row in rows)
        table.add_column(header, justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*map(str, row))
    console = rich.console.Console(width=400, markup=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines() if line.strip()))


def compile_with_progress(
    programs: Sequence[Program], jobs: int | None = None, ptx: bool = False, ray: str | None = None
) -> Iterator[Outcome]:
    return track(compile_all(programs, jobs, ptx, ray=ray), "Compiling", len(programs))


def check_output(path: Path) -> None:
    """Before the work, which may take minutes, rather than after."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"{path} must be a file in a folder that exists.")


def check_image(flag: str, path: Path) -> None:
    check_output(path)
    require("matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{flag} {path}: the name must end in .png, .svg or .pdf.")


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"this needs {package}. Install it, or cutlass-codegen's 'bench' extra.")
