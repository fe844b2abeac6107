"""Number formats, and the names that users and array libraries give them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    size: int
    array_name: str  # in NumPy, torch, CuPy and JAX; also the driver's name for tensor maps, in lower case
    aliases: tuple[str, ...]


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", 2, "float16", ("half", "f16")),
        DType("bf16", 2, "bfloat16", ("bfloat",)),
        DType("fp32", 4, "float32", ("float", "f32", "single")),
    )
}
# Lengths, indices and masks, which no kernel multiplies.
INTEGERS = {name: DType(name, size, name, ()) for name, size in (("int32", 4), ("int64", 8), ("bool", 1))}
ALL_DTYPES = DTYPES | INTEGERS

_SPELLINGS = {word: dtype.name for dtype in DTYPES.values() for word in (dtype.name, dtype.array_name, *dtype.aliases)}


def dtype_name(dtype: object) -> str:
    """Our name for a dtype of any library, or for any spelling of one. A dtype that we lack keeps its own name."""
    word = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    word = word.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)
