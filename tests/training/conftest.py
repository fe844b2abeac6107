"""Each test runs on the GPU, and on the CPU with the reference standing in for the kernels."""

import pytest

import codegen


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, torch):
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def library(device):
    from ..support import stand_in

    return stand_in.library() if device == "cpu" else codegen.jit()


@pytest.fixture
def kernels(library):
    from runtime.torch import wrap

    return wrap(library)
