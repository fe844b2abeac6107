"""MXFP4 and NVFP4 weights, as far as they need no GPU."""

import ml_dtypes
import numpy
import pytest
import safetensors

import runtime
from runtime import QuantizedWeight

from ..support import float4
from ..support.float4 import random_bytes
from ..support.helpers import ROOT


def test_mxfp4_keeps_every_code_and_scale():
    blocks, scales = random_bytes(2, 85, 3, 16), numpy.resize(numpy.arange(253, dtype=numpy.uint8), (2, 85, 3))
    for given in (scales, scales.view(ml_dtypes.float8_e8m0fnu)):
        weight = QuantizedWeight.from_mxfp4(blocks, given)
        assert (weight.shape, weight.bits, weight.group_size) == ((2, 96, 85), 4, 32)
        assert (weight.dequantize() == float4.mxfp4(blocks, scales)).all()


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1), (2, 1, 1), (2, 127), (2, 127, 1)])
def test_nvfp4_keeps_every_code_and_scale_with_any_kind_of_factor(shape):
    codes, scales = random_bytes(2, 127, 24), numpy.resize(numpy.arange(127, dtype=numpy.uint8), (2, 127, 3))
    factors = (2.0 ** random_bytes(*shape, 1, high=5))[..., 0].astype(numpy.float32)
    spread = factors.reshape(2, 1, -1) if factors.size > 1 else factors
    multiplied = QuantizedWeight.from_nvfp4(codes, scales.view(ml_dtypes.float8_e4m3fn), multiplier=factors)
    assert (multiplied.dequantize() == float4.nvfp4(codes, scales) * spread).all()
    divided = QuantizedWeight.from_nvfp4(codes, scales, divisor=factors)
    assert (divided.dequantize() == float4.nvfp4(codes, scales) / spread).all()


def test_mxfp4_agrees_with_the_loader_of_transformers():
    torch, loader = pytest.importorskip("torch"), pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = map(torch.from_numpy, (random_bytes(3, 10, 5, 16), random_bytes(3, 10, 5, low=110, high=140)))
    theirs = loader.convert_moe_packed_tensors(blocks, scales)
    assert torch.equal(QuantizedWeight.from_mxfp4(blocks, scales).dequantize(), theirs.cpu().float())


def test_a_file_keeps_them_and_says_that_it_is_the_second_version(tmp_path):
    weights = {
        "mx": QuantizedWeight.from_mxfp4(random_bytes(9, 5, 16), random_bytes(9, 5, high=250)),
        "nv": QuantizedWeight.from_nvfp4(random_bytes(2, 9, 40), random_bytes(2, 9, 5, high=127), multiplier=0.3),
    }
    runtime.save_weights(tmp_path / "floats", weights)
    for name, weight in runtime.load_weights(tmp_path / "floats", library="numpy").items():
        assert (weight.dequantize() == weights[name].dequantize()).all()
    QuantizedWeight.from_codes(numpy.ones((8, 4), int), numpy.ones((1, 4), numpy.float16)).save(tmp_path / "integers")
    for name, version in (("floats", "2"), ("integers", "1")):
        with safetensors.safe_open(tmp_path / name, "numpy") as file:
            assert file.metadata()["version"] == version


def test_a_stored_file_of_the_second_version_is_whole():
    weights = runtime.load_weights(ROOT / "tests/stored/weights-v2.safetensors", library="numpy")
    codes, scales = numpy.arange(1, 256, 2, dtype=numpy.uint8).reshape(4, 32), numpy.arange(16, dtype=numpy.uint8)
    assert (weights["mx"].dequantize() == float4.mxfp4(codes.reshape(4, 2, 16), 123 + scales[:8].reshape(4, 2))).all()
    assert (weights["nv"].dequantize() == float4.nvfp4(codes, 50 + scales.reshape(4, 4)) / 4).all()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: QuantizedWeight.from_mxfp4(random_bytes(4, 32), random_bytes(4, 2)), r"\[..., N, K/32, 16\]"),
        (lambda: QuantizedWeight.from_mxfp4(random_bytes(4, 2, 16), random_bytes(4, 2, low=255)), "NaN"),
        (lambda: QuantizedWeight.from_mxfp4(random_bytes(4, 2, 16), numpy.ones((4, 2))), "uint8 or e8m0"),
        (lambda: QuantizedWeight.from_nvfp4(random_bytes(4, 16), random_bytes(4, 2)), "exactly one"),
        (lambda: nvfp4(multiplier=1.0, divisor=1.0), "exactly one"),
        (lambda: QuantizedWeight.from_mxfp4(random_bytes(4, 2, 16), None), "scales is None"),
        (lambda: nvfp4(multiplier=1e37), "beyond fp32"),
        (lambda: nvfp4(divisor=1e-38), "beyond fp32"),
        (lambda: nvfp4(divisor=0.0), "a zero"),
        (lambda: nvfp4(multiplier=numpy.ones(3)), r"must be \[\] or \[4\]"),
        (lambda: nvfp4(multiplier=numpy.nan), "NaN"),
        (lambda: nvfp4(scale=127, multiplier=1.0), "NaN"),
        (lambda: nvfp4(scale=200, multiplier=1.0), "negative"),
    ],
)
def test_bad_arrays_are_refused(make, said):
    with pytest.raises((runtime.ArgumentError, runtime.ArgumentTypeError), match=said):
        make()


def nvfp4(scale=56, **factor):
    return QuantizedWeight.from_nvfp4(random_bytes(4, 16), numpy.full((4, 2), scale, numpy.uint8), **factor)


def test_nvfp4_agrees_with_the_loader_of_compressed_tensors():
    torch, loader = pytest.importorskip("torch"), pytest.importorskip("compressed_tensors.compressors.nvfp4.base")
    from compressed_tensors.quantization import preset_name_to_scheme

    codes, scales = torch.from_numpy(random_bytes(10, 40)), torch.from_numpy(random_bytes(10, 5, low=30, high=120))
    stored = {"weight_packed": codes, "weight_scale": scales.view(torch.float8_e4m3fn)}
    stored["weight_global_scale"] = divisor = torch.tensor([64.0])
    theirs = loader.NVFP4PackedCompressor.decompress(stored, preset_name_to_scheme("NVFP4A16", ["Linear"]))["weight"]
    assert torch.equal(QuantizedWeight.from_nvfp4(codes, scales, divisor=divisor).dequantize(), theirs.T.float())
