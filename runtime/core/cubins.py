"""A compiled kernel on disk: NAME.cubin, and NAME.json, which says what it was built from and proves it whole.

The driver takes a cubin with no length, so nothing is returned until its hash has been checked.
"""

import json
from pathlib import Path

from .files import write_atomically
from .manifest import sha256
from .program import Binary

VERSION = 1


def encode(name: str, key: str, binary: Binary) -> dict[str, bytes]:
    record = {
        "version": VERSION,
        "key": key,
        "sha256": sha256(binary.cubin),
        "registers": binary.registers,
        "spill_bytes": binary.spill_bytes,
        "serialized": binary.serialized,
        "cuda": binary.cuda,
    }
    return {f"{name}.cubin": binary.cubin, f"{name}.json": (json.dumps(record, indent=2) + "\n").encode()}


def write(folder: Path, name: str, key: str, binary: Binary) -> None:
    for file, data in encode(name, key, binary).items():
        write_atomically(folder / file, data)


def read(folder: Path, name: str, key: str) -> Binary | None:
    """None unless the cubin is there, whole, and built from `key`."""
    try:
        record = json.loads((folder / f"{name}.json").read_bytes())
        cubin = (folder / f"{name}.cubin").read_bytes()
        if (record["version"], record["key"], record["sha256"]) == (VERSION, key, sha256(cubin)):
            notes = record["registers"], record["spill_bytes"], record["serialized"]
            return Binary(cubin, *notes, int(record.get("cuda", Binary.cuda)))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    return None
