"""Installed as `runtime`, which is another name for `cutlass_codegen.runtime`."""

from cutlass_codegen.runtime import *  # noqa: F403  (for type checkers, which cannot see through the alias)
from cutlass_codegen.runtime import aliases

aliases.install("runtime", "cutlass_codegen.runtime")
