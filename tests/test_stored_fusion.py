"""A config and its bundle, as the release that added programs, scales and training wrote them. Never change them."""

import tarfile

import pytest

import runtime
from codegen.config import loader
from codegen.rehearsal import rehearse, typical_device
from runtime.core.bundle import Bundle

from .support.helpers import ROOT, run_python

STORED = ROOT / "tests/stored/fusion"


@pytest.fixture
def bundle(tmp_path):
    with tarfile.open(STORED / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_config_gives_the_same_kernels(bundle):
    config = loader.load(STORED / "tiles.yaml")
    assert {x.kernel.name for x in config.designs} == {x.name for x in Bundle(bundle).kernels if x.spec}


def test_every_kernel_loads_with_no_compiler_and_gets_its_arguments(bundle, fake_gpu):
    runtime.load(bundle, compile=False).preload()
    assert fake_gpu.compiled == []
    for kernel in filter(lambda x: x.spec, Bundle(bundle).kernels):
        planner = rehearse(kernel, kernel.spec["shapes"][0], typical_device("sm_90a"))
        assert kernel in [launch.kernel for launch in planner.launches]


@pytest.mark.gpu
def test_the_bundle_verifies(bundle):
    assert "checks passed" in run_python("from codegen.cli import main; main()", "verify", bundle)
