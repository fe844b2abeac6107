"""Reads an array's address, shape and type from its DLPack capsule. The structures are those of `dlpack.h`."""

import ctypes
from typing import Any, NamedTuple

_READ_ONLY = 1
# By DLDataTypeCode: the start of NumPy's name, which the width completes, or the whole name.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class Exported(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None for a row-major array
    dtype: str
    readonly: bool


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(array: Any, stream: int | None) -> Exported:
    """The producer orders `stream` after its own work. We never claim the capsule, so it frees itself when dropped."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # the protocol's way to find a producer from before version 1
        capsule = array.__dlpack__(stream=stream)
    if _capsule_name(capsule) == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if versioned.version[0] != 1:
            raise BufferError(f"it has DLPack version {versioned.version[0]}, and we read version 1.")
        tensor, readonly = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor, readonly = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Exported(tensor.data + tensor.byte_offset, shape, strides, _dtype(tensor), readonly)


def _dtype(tensor: _Tensor) -> str:
    name = f"{_FAMILIES[tensor.code]}{tensor.bits}" if tensor.code in _FAMILIES else _NAMES.get(tensor.code)
    name = name or f"dlpack type {tensor.code} of {tensor.bits} bits"
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"
