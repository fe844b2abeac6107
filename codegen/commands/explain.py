"""`codegen explain`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from ..ops import OPERATIONS
from ..rehearsal import typical_device
from .common import SHAPE_HELP, ConfigOption, SmsOption, check_image
from .selection import designs_named, serving

VERSION = 1


def explain(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A kernel or family. Default: all.")] = None,
    config: ConfigOption = Path("tiles.yaml"),
    shape: Annotated[str | None, typer.Option(help=f"Also show the schedule. {SHAPE_HELP}")] = None,
    sms: SmsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    image: Annotated[Path | None, typer.Option(help="Draw one kernel's schedule, as .png, .svg or .pdf.")] = None,
) -> None:
    """Show a kernel's budgets, its tile and warps, and which SM does what."""
    chosen = designs_named(config, name)
    sizes = None
    if shape:
        able, sizes = serving([design.kernel for design in chosen], shape)
        chosen = [design for design in chosen if design.kernel in able]
    if image:
        check_image("--image", image)
        if not OPERATIONS[chosen[0].kernel.op].draw:
            raise UsageError("--image draws GEMM kernels only.")
        if len(chosen) > 1 or not shape:
            raise UsageError(f"--image needs --shape and the name of one kernel, such as {chosen[0].kernel.name}.")
    kernels: list[dict[str, Any]] = [
        {"name": x.kernel.name, "op": x.kernel.op, "arch": x.kernel.arch, "spec": x.kernel.spec}
        | OPERATIONS[x.kernel.op].explain(x, sizes, typical_device(x.kernel.arch, sms))
        for x in chosen
    ]
    if as_json:
        print(json.dumps({"version": VERSION, "kernels": kernels}))
    else:
        print("\n\n".join("\n".join(OPERATIONS[kernel["op"]].describe(kernel)) for kernel in kernels))
    if image and (draw := OPERATIONS[chosen[0].kernel.op].draw):
        draw(kernels[0], image)
