"""`codegen export`."""

from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.core.files import read_if_present, with_lf, write_atomically

from ..errors import UsageError
from ..export import files
from ..rehearsal import typical_device
from .common import ConfigOption, ShapesOption, SmsOption, designs_for, shapes_by_kernel


def export(
    name: Annotated[str, typer.Argument(help="One kernel of the config.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")],
    config: ConfigOption = Path("tiles.yaml"),
    shapes: ShapesOption = None,
    sms: SmsOption = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
) -> None:
    """Write a kernel with a C++ launcher for its shapes, and a CMake file."""
    designs = {design.kernel.name: design for design in designs_for(config, name)}
    if name not in designs:
        members = [x for x, design in designs.items() if design.kernel.family == name]
        raise UsageError(
            f"{config} has no single kernel named {name!r}. {suggestion('' if members else name, members or designs)}"
        )
    kernel = designs[name].kernel
    if not (sizes := shapes_by_kernel([kernel], shapes or ()).get(kernel) or kernel.spec["shapes"]):
        raise UsageError(
            f"a launcher is planned for given shapes. Give '{name}' `shapes` in the config, or pass --shape."
        )
    written = files(designs[name], sizes, typical_device(kernel.arch, sms))
    differ = [x for x, data in written.items() if with_lf(read_if_present(out / x) or data) != with_lf(data)]
    if differ and not force:
        raise UsageError(f"{out / differ[0]} is in the way. Choose another folder, or pass --force.")
    for path, data in written.items():
        write_atomically(out / path, data)
    print(f"Wrote '{name}' to {out}, for {len(sizes)} shape{'s' * (len(sizes) != 1)}.")
