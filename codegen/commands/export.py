"""`codegen export`."""

import contextlib
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.errors import DeviceError, suggestion
from cutlass_codegen.runtime.core.files import read_if_present, with_lf, write_atomically
from cutlass_codegen.runtime.core.manifest import Kernel

from ..errors import UsageError
from ..export import files
from ..export.ranges import Ranges
from ..export.weights import packed_files
from ..rehearsal import typical_device
from .common import SHAPE_HELP, ConfigOption
from .selection import designs_for, serving

_RANGE = re.compile(r"(\d+)\s*\.\.\s*(\d+)")


def export(
    name: Annotated[str, typer.Argument(help="One kernel of the config.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")],
    config: ConfigOption = Path("tiles.yaml"),
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help=f"{SHAPE_HELP} A size may be a range, as in 1..8192x4096x4096. May be repeated."),
    ] = None,
    sms: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Of the GPU. The default is this one's, or a typical card's."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    weights: Annotated[Path | None, typer.Option(help="A weight file, to pack for a quantized kernel.")] = None,
) -> None:
    """Write a kernel with a C++ launcher for its shapes, and a CMake file."""
    designs = {design.kernel.name: design for design in designs_for(config, name)}
    if name not in designs:
        members = [x for x, design in designs.items() if design.kernel.family == name]
        raise UsageError(
            f"{config} has no single kernel named {name!r}. {suggestion('' if members else name, members or designs)}"
        )
    kernel = designs[name].kernel
    own = [{key: range(x, x + 1) for key, x in shape.items()} for shape in kernel.spec["shapes"]]
    if not (sizes := [_ranges(kernel, text) for text in shapes or ()] or own):
        raise UsageError(
            f"a launcher is planned for given sizes. Give '{name}' `shapes` in the config, or pass --shape, in which"
            " a size may be a range such as 1..8192."
        )
    packed = dict(packed_files(kernel, {key: x[-1] for key, x in sizes[0].items()}, weights)) if weights else {}
    written = files(designs[name], sizes, _device(kernel, sms)) | packed
    differ = [x for x, data in written.items() if with_lf(read_if_present(out / x) or data) != with_lf(data)]
    if differ and not force:
        raise UsageError(f"{out / differ[0]} is in the way. Choose another folder, or pass --force.")
    for path, data in written.items():
        write_atomically(out / path, data)
    count = sum(math.prod(map(len, ranges.values())) for ranges in sizes)
    print(f"Wrote '{name}' to {out}, for {count:,} shape{'s' * (count != 1)}.")


def _ranges(kernel: Kernel, text: str) -> Ranges:
    low, high = (serving([kernel], _RANGE.sub(end, text))[1] for end in (r"\1", r"\2"))
    if backwards := [key for key in low if low[key] > high[key]]:
        raise UsageError(f"--shape {text!r}: the range of {backwards[0]} must go from its least to its greatest.")
    return {key: range(low[key], high[key] + 1) for key in low}


def _device(kernel: Kernel, sms: int | None) -> driver.Device:
    """This machine's if it can run the kernel, so that the launcher chooses as a call here does."""
    with contextlib.suppress(DeviceError):
        if not sms and (device := driver.device(0)).runs(kernel):
            return device
    return typical_device(kernel.arch, sms)
