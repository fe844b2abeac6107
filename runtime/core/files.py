"""Writing files so that a reader sees all of one or none of it, and reading them back."""

import os
import threading
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, exclusive: bool = False) -> None:
    """`exclusive` promises that nobody else is writing, so a killed writer's temporary file is reused, not left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = "codegen" if exclusive else f"{os.getpid()}.{threading.get_ident()}"
    temporary = path.with_name(f".{path.name}.{writer}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def with_lf(text: bytes) -> bytes:
    """git may check a text file out with CRLF, which is no edit."""
    return text.replace(b"\r\n", b"\n")


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
