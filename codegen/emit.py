"""A config into the files of a bundle."""

from collections.abc import Sequence

from runtime import bundle_writer

from .ops import OPERATIONS
from .render import Design, render


def bundle_files(designs: Sequence[Design]) -> dict[str, bytes]:
    """Adds the helper kernels that the operations need. The same designs always give the same bytes."""
    used = dict.fromkeys((design.kernel.op, design.kernel.arch) for design in designs)
    helpers = {design.kernel.name: design for op, arch in used for design in OPERATIONS[op].helpers(arch)}
    return bundle_writer.contents([(design.kernel, render(design)) for design in [*designs, *helpers.values()]], {})
