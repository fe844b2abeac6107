"""`tuned.json`: for each GPU, the kernel that was quickest on each shape."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from runtime.files import write_atomically

from ..errors import ConfigError

FORMAT = "cutlass-codegen tuning"
VERSION = 1


class Entry(BaseModel, frozen=True, extra="forbid"):
    kernel: str  # in the config
    shape: dict[str, int]
    keys: dict[str, Any]  # that turn it into the winner
    schedule: str | None = None
    splits: int | None = None
    sizes: tuple[PositiveInt, ...]  # as the runtime knows the shape
    us: float
    default_us: float
    peer_us: float | None = None


class _File(BaseModel):
    gpus: dict[str, list[Entry]]


def read(path: Path) -> dict[str, list[Entry]]:
    """Empty if there is no file yet."""
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ConfigError(f"{path} was not written by `codegen tune`: its format is not '{FORMAT}'.")
    if (version := document.get("version")) != VERSION:
        raise ConfigError(f"{path} has format version {version!r}, and this release reads version {VERSION}.")
    try:
        return _File.model_validate(document).gpus
    except ValidationError as failure:
        first = failure.errors()[0]
        raise ConfigError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def record(path: Path, gpu: str, entry: Entry, rivals: Sequence[str]) -> None:
    """Replaces any earlier win by one of the kernels that took part. Each entry has its own line, in a fixed order."""
    gpus = read(path)
    gpus[gpu] = [*(x for x in gpus.get(gpu, ()) if x.kernel not in rivals or x.sizes != entry.sizes), entry]

    def listed(name: str) -> str:
        entries = sorted(gpus[name], key=lambda x: (x.kernel, x.sizes))
        lines = ",\n".join(f"      {json.dumps(x.model_dump(exclude_none=True))}" for x in entries)
        return f"    {json.dumps(name)}: [\n{lines}\n    ]"

    body = ",\n".join(map(listed, sorted(gpus)))
    write_atomically(
        path, f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "gpus": {{\n{body}\n  }}\n}}\n'.encode()
    )
