import functools

import hypothesis
import pytest

import codegen
import runtime
from runtime.core import archs, driver

from .support.fake_gpu import FakeGpu

pytest_plugins = ["tests.support.changes"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@functools.cache
def _own_arch():
    """None without a GPU that the kernels, and torch, can use."""
    try:
        device = driver.device(0)
        import torch
    except (runtime.Error, ImportError):
        return None
    return device.arch if device.capability >= archs.OLDEST and torch.cuda.is_available() else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not _own_arch():
            pytest.skip("needs a GPU, and torch with CUDA")
        if _own_arch() != archs.HOPPER and not {"arch", "portable_arch"} & {*item.fixturenames}:
            pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session")
def portable_arch():
    return (_own_arch() or "sm_90").removesuffix("a")


@pytest.fixture(scope="session", params=["hopper", "portable"])
def arch(request, portable_arch):
    """A test that uses this runs on both skeletons, where the GPU has both."""
    if request.param == "hopper" and _own_arch() != archs.HOPPER:
        pytest.skip("needs a Hopper GPU")
    return archs.HOPPER if request.param == "hopper" else portable_arch


@pytest.fixture(scope="session")
def jit(arch):
    return codegen.jit(arch=arch)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def ints(torch):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype, device="cuda")


@pytest.fixture
def fake_gpu(monkeypatch):
    return FakeGpu(monkeypatch)
