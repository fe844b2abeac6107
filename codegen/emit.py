"""A config into the files of a bundle."""

from collections.abc import Sequence

from cutlass_codegen.runtime.compile import bundle_writer

from .ops import helpers_of
from .render import Design, render


def bundle_files(designs: Sequence[Design]) -> dict[str, bytes]:
    """Adds the helper kernels that the operations need. The same designs always give the same bytes."""
    helpers = {helper.kernel.name: helper for design in designs for helper in helpers_of(design.kernel)}
    return bundle_writer.contents([(design.kernel, render(design)) for design in [*designs, *helpers.values()]], {})
