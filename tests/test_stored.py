"""Files as a release wrote them, which every later one must open. Never change them: add others for a new version.

The times in the tuning file are invented.
"""

import tarfile

import numpy
import pytest

import runtime
from codegen.config import loader
from runtime.compile import cache
from runtime.core.bundle import Bundle

from .support.fake_gpu import Array
from .support.helpers import ROOT, run_python

pytestmark = pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/v*")), ids=lambda path: path.name)
WEIGHT = (numpy.arange(128 * 8).reshape(128, 8) // 3 % 16 - 8) * numpy.repeat([0.5, 0.25], 64)[:, None]


@pytest.fixture
def bundle(stored, tmp_path):
    with tarfile.open(stored / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_config_and_its_tuning_give_the_same_kernels(stored, bundle):
    config = loader.load(stored / "tiles.yaml")
    assert config.skipped == []
    assert {x.kernel.name for x in config.designs} == {x.name for x in Bundle(bundle).kernels if x.spec}


def test_every_kernel_of_the_bundle_gets_its_arguments_with_no_compiler(stored, bundle, fake_gpu):
    kernels = runtime.load(bundle, compile=False)
    kernels.preload()

    def half(*shape):
        return Array(*shape, dtype="fp16")

    assert kernels.plan("linear", half(16, 256), half(64, 256).T, bias=half(64)).kernel == "linear_sm_90a_64x64x64"
    packed = runtime.QuantizedWeight.load(stored / "weight.safetensors", library="numpy")
    words, factors = Array(*packed._words.shape, dtype="int32"), half(*packed._factors.shape)
    calls = {
        "linear": ([half(16, 255), half(64, 255).T], {"bias": half(64)}),
        "int4": ([half(3, 128), runtime.QuantizedWeight(words, factors, None, packed._layout)], {}),
        "attend": ([half(1, 2, 70, 64)] * 3, {}),
        "conv": ([half(1, 9, 9, 3), half(8, 3, 3, 3)], {}),
        "experts": ([half(9, 64), half(4, 64, 64), Array(9, dtype="int32")], {}),
    }
    for kernel in filter(lambda x: x.spec, Bundle(bundle).kernels):
        arrays, operands = calls[kernel.family]
        kernels[kernel.name](*arrays, **operands)
        assert fake_gpu.launches[-1]["kernel"] == kernel.name
    assert fake_gpu.compiled == []


@pytest.mark.slow
def test_its_sources_still_compile(stored, bundle):
    opened = Bundle(bundle)
    assert all(cache.compile_cached(opened.program(x)).cubin for x in opened.kernels if x.family == "experts")


def test_the_weight_is_whole(stored):
    assert (runtime.QuantizedWeight.load(stored / "weight.safetensors", library="numpy").dequantize() == WEIGHT).all()


@pytest.mark.gpu
def test_the_bundle_verifies_and_multiplies_by_the_weight(stored, bundle, torch):
    assert "checks passed" in run_python("from codegen.cli import main; main()", "verify", bundle)
    weight, kernels = runtime.QuantizedWeight.load(stored / "weight.safetensors"), runtime.load(bundle, compile=False)
    for name in ("int4_sm_90a", "int4_sm_90"):
        assert (kernels[name](torch.eye(128, device="cuda").half(), weight).cpu().numpy() == WEIGHT).all()
