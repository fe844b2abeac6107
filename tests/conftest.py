import functools

import hypothesis
import pytest

import codegen
import runtime
from runtime import driver

from .support.fake_gpu import FakeGpu

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@functools.cache
def _no_gpu():
    try:
        if driver.device(0).arch != "sm_90a":
            return "needs a Hopper GPU"
        import torch
    except (runtime.Error, ImportError):
        return "needs a Hopper GPU and torch"
    return None if torch.cuda.is_available() else "needs torch with CUDA"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _no_gpu():
        pytest.skip(_no_gpu())


@pytest.fixture(scope="session")
def jit():
    return codegen.jit()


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
