"""Number formats, and the names that users and array libraries give them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    size: int
    array_name: str  # in NumPy, torch, CuPy and JAX
    aliases: tuple[str, ...]


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", 2, "float16", ("half", "f16")),
        DType("bf16", 2, "bfloat16", ("bfloat",)),
        DType("fp32", 4, "float32", ("float", "f32", "single")),
        DType("e4m3", 1, "float8_e4m3fn", ("fp8", "fp8_e4m3", "float8_e4m3")),
        DType("e5m2", 1, "float8_e5m2", ("fp8_e5m2",)),
        DType("int8", 1, "int8", ("i8", "s8")),
        DType("int32", 4, "int32", ("i32", "s32")),
    )
}
FLOATS = ("fp16", "bf16", "fp32")  # in the order of the helper kernels' codes
FP8 = ("e4m3", "e5m2")
INTEGERS = ("int32", "int64")  # that an index may have
# With those that only indices, masks and an epilogue's operands have.
ALL_DTYPES = DTYPES | {name: DType(name, size, name, ()) for name, size in (("int64", 8), ("bool", 1))}
PEAKS = {"e4m3": 448, "e5m2": 57344, "int8": 127}  # the greatest value of each type that may have scales
BYTES = tuple(PEAKS)  # in the order of the helper kernel's codes
SCALE_TYPES = (*FLOATS, "e8m0")
KNOWN_DTYPES = ALL_DTYPES | {"e8m0": DType("e8m0", 1, "float8_e8m0fnu", ("ue8m0", "float8_e8m0"))}

_SPELLINGS = {
    word: dtype.name for dtype in KNOWN_DTYPES.values() for word in (dtype.name, dtype.array_name, *dtype.aliases)
}


def dtype_name(dtype: object) -> str:
    """Our name for a dtype of any library, or for any spelling of one. A dtype that we lack keeps its own name."""
    word = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    word = word.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)
