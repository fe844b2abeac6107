"""Installed as `codegen`, which is another name for `cutlass_codegen`."""

from cutlass_codegen import *  # noqa: F403  (for type checkers, which cannot see through the alias)
from cutlass_codegen.runtime import aliases

aliases.install("codegen", "cutlass_codegen")
