"""`tuned.json`: for each GPU, the kernel that was quickest on each shape."""

import collections
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from cutlass_codegen.runtime.core.files import write_atomically
from cutlass_codegen.runtime.planning.tuning import MAX_SIZE

from ..errors import ConfigError

FORMAT = "cutlass-codegen tuning"
VERSION = 1


class Entry(BaseModel, frozen=True, extra="forbid", defer_build=True):
    kernel: str  # in the config
    shape: dict[str, int]
    keys: dict[str, Any]  # that turn it into the winner
    schedule: str | None = None
    splits: int | None = None
    sizes: tuple[Annotated[int, Field(gt=0, le=MAX_SIZE)], ...]  # as the runtime knows the shape
    us: float
    default_us: float
    peer_us: float | None = None


class _File(BaseModel, defer_build=True):
    gpus: dict[str, list[Entry]]


def read(path: Path) -> dict[str, list[Entry]]:
    """Empty if there is no file yet."""
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=functools.partial(_without_repeats, path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ConfigError(f"{path} was not written by `codegen tune`: its format is not '{FORMAT}'.")
    if (version := document.get("version")) != VERSION:
        raise ConfigError(f"{path} has format version {version!r}, and this release reads version {VERSION}.")
    try:
        gpus = _File.model_validate(document).gpus
    except ValidationError as failure:
        first = failure.errors()[0]
        raise ConfigError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    for gpu, entries in gpus.items():
        for (kernel, sizes), count in collections.Counter((x.kernel, x.sizes) for x in entries).items():
            if count > 1:
                raise ConfigError(
                    f'{path}: kernel {kernel!r} has {count} winners for "sizes": {list(sizes)} on {gpu!r}, as a merge'
                    " can leave it. Keep one of those lines."
                )
    return gpus


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last, and so lose a GPU's entries if two branches had each added it."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ConfigError(f"{path}: {key!r} is given {count} times, as a merge can leave it. Join them into one.")
    return dict(pairs)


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
