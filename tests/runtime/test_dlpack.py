"""Our reading of DLPack capsules, against NumPy's and torch's exports on the CPU."""

import gc
import weakref

import numpy
import pytest

from runtime.frameworks import dlpack


class Unversioned:
    def __init__(self, array):
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


@pytest.mark.parametrize("export", [lambda array: array, Unversioned])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64", "uint8", "bool", "complex64"])
def test_a_view_reads_as_numpy_describes_it(export, dtype):
    view = numpy.zeros((4, 5, 6), dtype)[1:, ::2, ::-1]
    assert dlpack.read(export(view), None) == (view.ctypes.data, (3, 3, 6), (30, 12, -1), dtype, False)


def test_a_scalar_and_a_read_only_array_are_told_apart():
    assert dlpack.read(numpy.zeros(()), None).shape == ()
    assert dlpack.read(numpy.broadcast_to(numpy.zeros(1), (3,)), None).readonly


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_types_that_numpy_lacks_have_their_names(dtype):
    torch = pytest.importorskip("torch")
    assert dlpack.read(torch.zeros(3, dtype=getattr(torch, dtype)), None).dtype == dtype


def test_reading_keeps_no_hold_on_the_array():
    array = numpy.zeros(3)
    dlpack.read(array, None)
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert alive() is None
