"""`codegen init` and `codegen schema`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..config import loader
from ..errors import UsageError
from ..render import TEMPLATES


def init(path: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("tiles.yaml")) -> None:
    """Write a starter config."""
    if path.is_dir():
        path /= "tiles.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write((TEMPLATES / "starter.yaml").read_bytes())
    except FileExistsError:
        raise UsageError(f"{path} exists already, and was left as it is.") from None
    print(f"Wrote {path}. Next: codegen emit --config {shlex.quote(str(path))}")


def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    print(json.dumps(loader.schema(), indent=2))
