"""Quantized weights in safetensors files. The format holds plain codes, and knows nothing of any kernel."""

import importlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..core.errors import ArgumentError, WeightFileError
from ..core.files import write_atomically
from ..dtypes import dtype_name
from ..formats import FLOAT4_GROUPS
from ..integers import ceil_div
from . import arrays
from .arrays import Array
from .layout import TERMS, Layout

FORMAT = "cutlass-codegen quantized weights"
VERSIONS = ("1", "2")  # the second adds 4-bit floats, and a file without any is still the first
_LIBRARIES = {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy", "numpy": "numpy"}
_OPTIONAL = ("zeros", "offsets", "g_idx")


Weight = TypeVar("Weight")


class Stored(NamedTuple):
    """What a file holds of one weight."""

    layout: Layout
    codes: Array  # one to an element
    others: dict[str, Array]  # the scales, and whichever of the zeros, offsets, g_idx and multipliers it has


def write(path: str | os.PathLike[str], weights: Iterable[tuple[str, Stored]]) -> None:
    import safetensors.numpy

    tensors, described = dict[str, Array](), {}
    for name, (layout, codes, others) in weights:
        width = layout.width
        codes = arrays.padded(codes, -2, 32 // width)
        parts = {"codes": arrays.joined((codes[..., i :: 32 // width, :] for i in range(32 // width)), width), **others}
        parts = {key: _to_host(x) for key, x in parts.items()}
        parts |= {"scales": parts["scales"].astype("uint8")} if layout.kind else {}
        tensors |= {f"{name}.{key}": x for key, x in parts.items()}
        entry = {"shape": layout.shape, "bits": layout.bits, "group_size": layout.group_size, "has": [*parts]}
        entry |= {"kind": layout.kind} if layout.kind else {}
        described[name] = entry | {"crc32": _checksum(entry, parts)}
    version = VERSIONS[any("kind" in entry for entry in described.values())]
    metadata = {"format": FORMAT, "version": version, "weights": json.dumps(described)}
    try:
        write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))
    except (OSError, ValueError) as error:
        raise WeightFileError(f"cannot write {path}: {error}") from None


def read(
    path: str | os.PathLike[str], library: str, device: Any, make: Callable[[Stored], Weight]
) -> dict[str, Weight]:
    """Each weight goes through `make` as soon as it is read. If that refuses it, the file counts as damaged."""
    import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
    import safetensors

    if library not in list(_LIBRARIES):
        raise ArgumentError(f"library is {library!r}, and must be one of {', '.join(_LIBRARIES)}.")
    device = "cuda" if device is None and library == "torch" else device
    try:
        xp = arrays.namespace(empty=importlib.import_module(_LIBRARIES[library]).zeros(0))
        xp.asarray([0], device=device)
    except (ImportError, RuntimeError, AssertionError, ValueError, TypeError) as error:
        advice = "Without a GPU, pass device='cpu' or library='numpy'."
        raise ArgumentError(f"{library} cannot make arrays on device {device!r}. {advice} ({error})") from None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            described = _described(file.metadata() or {}, path)
            _check_listed(described, {*file.keys()})
            return {name: make(_stored(file, name, entry, xp, device)) for name, entry in described.items()}
    except OSError as error:
        raise WeightFileError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise WeightFileError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _described(metadata: Mapping[str, str], path: object) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise WeightFileError(f"{path} does not hold {FORMAT}. For a checkpoint, use from_awq or from_gptq.")
    if metadata.get("version") not in VERSIONS:
        raise WeightFileError(
            f"{path} has format version {metadata.get('version')}, and this runtime reads up to version {VERSIONS[-1]}."
            " Upgrade cutlass-codegen."
        )
    return dict(json.loads(metadata["weights"]))


def _check_listed(described: Mapping[str, Any], tensors: set[str]) -> None:
    """Without one of these, a weight would still load, and have other values."""
    for name, key in itertools.product(described, _OPTIONAL):
        if f"{name}.{key}" in tensors and key not in described[name]["has"]:
            raise ValueError(f"it holds {name}.{key}, which its metadata does not list.")


def _stored(file: Any, name: str, entry: Mapping[str, Any], xp: Any, device: Any) -> Stored:
    def on_host(key: str) -> Array:
        # From the header, because safetensors has dtypes that it cannot hand to NumPy.
        if (kind := file.get_slice(f"{name}.{key}").get_dtype()) not in types.get(key, ("I32",)):
            raise TypeError(f"{name}.{key} is {kind}.")
        return file.get_tensor(f"{name}.{key}")

    def read(key: str) -> Array:
        dtype = dtype_name(parts[key].dtype).replace("uint8", "int32")
        return arrays.cast(
            xp.asarray(parts[key].astype("int32" if dtype == "int32" else "float32"), device=device), dtype
        )

    floats = entry.get("kind", "")
    types = {"scales": ("U8",), "multipliers": ("F32",)} if floats else dict.fromkeys(TERMS, ("F16", "BF16"))
    optional = ["multipliers"] * (floats == "nvfp4") if floats else [x for x in _OPTIONAL if x in entry["has"]]
    parts = {key: on_host(key) for key in ("codes", "scales", *optional)}
    if "crc32" in entry and entry["crc32"] != _checksum(entry, parts):
        raise ValueError(f"the checksum of '{name}' does not match its data.")
    layout = Layout.checked(entry["shape"], entry["bits"], None if floats else entry["group_size"], ())
    layout = layout._replace(group_size=FLOAT4_GROUPS[floats], kind=floats) if floats else layout
    (*batch, depth, columns), words = layout.shape, read("codes")
    if tuple(words.shape) != (*batch, ceil_div(depth * layout.width, 32), columns):
        raise ValueError(f"{name}.codes has shape {list(words.shape)}.")
    codes = arrays.split(words, layout.width, -2)[..., :depth, :]
    for key, shape in {"scales": (*batch, layout.groups, columns), "multipliers": (*batch, columns)}.items():
        if floats and key in parts and parts[key].shape != shape:
            raise ValueError(f"{name}.{key} has shape {list(parts[key].shape)}.")
    return Stored(layout, codes, {key: read(key) for key in ("scales", *optional)})


def _checksum(entry: Mapping[str, Any], parts: Mapping[str, Array]) -> int:
    """Of the numbers that say how to read a weight, and then of its tensors in the order of their names."""
    total = zlib.crc32(json.dumps([entry["shape"], entry["bits"], entry["group_size"]]).encode())
    for key in sorted(parts):
        total = zlib.crc32(parts[key].tobytes(), total)
    return total


def _to_host(x: Array) -> Array:
    """Not every library can hand bf16 to NumPy."""
    import numpy

    dtype = dtype_name(x.dtype)
    wide = x if dtype == "int32" else arrays.cast(x, "fp32")
    host = wide.cpu() if hasattr(wide, "cpu") else wide.get() if hasattr(wide, "get") else wide
    return arrays.cast(numpy.ascontiguousarray(host), dtype)
