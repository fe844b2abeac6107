"""DLPack exports that torch never makes itself."""

import ctypes


class Exported:
    """A torch tensor seen only through DLPack, with its DLManagedTensorVersioned edited on the way."""

    FLAGS, DATA, STRIDES, BYTE_OFFSET = 24, 32, 64, 72

    def __init__(self, tensor, byte_offset=0, null_strides=False, readonly=False):
        self.tensor, self.edits = tensor, (byte_offset, null_strides, readonly)
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream=None, **_):
        capsule = self.tensor.__dlpack__(stream=stream, max_version=(1, 0))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        base = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        words = (ctypes.c_uint64 * 10).from_address(base)
        byte_offset, null_strides, readonly = self.edits
        words[self.DATA // 8] -= byte_offset
        words[self.BYTE_OFFSET // 8] += byte_offset
        words[self.STRIDES // 8] *= not null_strides
        words[self.FLAGS // 8] |= readonly
        return capsule
