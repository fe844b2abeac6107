"""The language of epilogues and scores. A program is parsed into trees, and is never evaluated as Python."""

from .dialects import ANY, CALL_OPTIONS, EPILOGUE, FUNCTIONS, REDUCTIONS, RESERVED_FUNCTIONS, Dialect
from .program import FRAGMENT_COLUMNS, MAIN, Epilogue, Statement
from .source import MAX_NODES, ProgramError
from .statements import checked, parse, read
from .tree import (
    COMPARISONS,
    INDICES,
    INTERLEAVED,
    PRECEDENCE,
    SCALARS,
    SCORE_KINDS,
    Node,
    contiguous_run,
    period_along_n,
    rotation_of,
)

__all__ = [
    "ANY",
    "CALL_OPTIONS",
    "COMPARISONS",
    "EPILOGUE",
    "FRAGMENT_COLUMNS",
    "FUNCTIONS",
    "INDICES",
    "INTERLEAVED",
    "MAIN",
    "MAX_NODES",
    "PRECEDENCE",
    "REDUCTIONS",
    "RESERVED_FUNCTIONS",
    "SCALARS",
    "SCORE_KINDS",
    "Dialect",
    "Epilogue",
    "Node",
    "ProgramError",
    "Statement",
    "checked",
    "contiguous_run",
    "parse",
    "period_along_n",
    "read",
    "rotation_of",
]
