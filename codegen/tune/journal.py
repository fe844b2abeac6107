"""What a run has found so far, a line at a time, so that the next can go on from there."""

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cutlass_codegen.runtime.core.manifest import sha256


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._found: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # the last may be cut short
                self._found.update(json.loads(line))

    def once(self, key: object, find: Callable[[], Any]) -> Any:
        """The result comes back as JSON holds it."""
        if (name := sha256(repr(key).encode())) not in self._found:
            line = json.dumps({name: find()})
            with self._lock, self._path.open("a") as file:
                file.write(f"\n{line}")
                self._found |= json.loads(line)
        return self._found[name]

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)
