"""A program's text, read by Python's parser, and errors that say where in it they are."""

import ast
import re
import warnings
from typing import NamedTuple

from ..core.errors import ArgumentError
from .advice import FOR_CHARACTER
from .dialects import Dialect

MAX_LENGTH = 2000  # of one statement, or of an expression
MAX_PROGRAM_LENGTH = 16_000  # with its comments
MAX_NODES = 128  # of one expression
_ALLOWED = r"A-Za-z0-9_ \t+\-*/<>=!().,\[\]"


class Position(NamedTuple):
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}"


class ProgramError(ArgumentError):
    def __init__(self, position: Position, reason: str) -> None:
        super().__init__(position, reason)
        self.position, self.reason = position, reason

    def __str__(self) -> str:
        return f"{self.position}: {self.reason}"


class Source:
    """Indentation means nothing, so each line loses its own before Python sees it."""

    def __init__(self, text: str, dialect: Dialect) -> None:
        text = re.sub(r"\r\n?", "\n", text.rstrip()) if dialect.has_programs else text.strip()
        if len(text) > (limit := MAX_PROGRAM_LENGTH if dialect.has_programs else MAX_LENGTH):
            reason = f"the {dialect.name} has {len(text):,} characters, and the limit is {limit:,}."
            raise ProgramError(_position(text, limit), reason)
        if dialect.has_programs:  # what is left of leading whitespace, such as a form feed, counts as spaces
            text = re.sub(r"(?m)^[^\S\n]+", lambda found: " " * len(found[0]), re.sub(r"#.*", "", text))
        if stray := re.search(f"[^{_ALLOWED}%;\n]" if dialect.has_programs else f"[^{_ALLOWED}]", text):
            hint = ", which is one arithmetic expression on one line" * (not dialect.has_programs)
            reason = f"{stray[0]!r} cannot appear in the {dialect.name}{hint}. {FOR_CHARACTER.get(stray[0], '')}"
            raise ProgramError(_position(text, stray.start()), reason.rstrip())
        self._lines = text.split("\n")

    def statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(map(str.lstrip, self._lines))).body
        except SyntaxError as error:
            position = self._position(min(error.lineno or 1, len(self._lines)), max((error.offset or 1) - 1, 0))
            if "nested" in error.msg:
                raise too_deep(position) from None
            line = self._lines[position.line - 1].strip()
            hint = " Statements go one to a line, or are parted by ';'." * (line.count(" = ") > 1)
            raise ProgramError(position, f"{line[:200]!r} is not an expression: {error.msg}.{hint}") from None
        except (RecursionError, MemoryError):
            raise too_deep(Position()) from None

    def position(self, node: ast.expr | ast.stmt) -> Position:
        return self._position(node.lineno, node.col_offset)

    def _position(self, line: int, offset: int) -> Position:
        text = self._lines[line - 1]
        return Position(line, 1 + offset + len(text) - len(text.lstrip()))


def too_deep(position: Position) -> ProgramError:
    reason = f"the expression is over the limit of {MAX_NODES} terms, operations and levels of brackets."
    return ProgramError(position, reason)


def _position(text: str, offset: int) -> Position:
    return Position(1 + text.count("\n", 0, offset), offset - text.rfind("\n", 0, offset))
