"""Quantized weights from codes, checkpoints and files, in NumPy."""

import json
import re

import numpy
import pytest
import safetensors.numpy

import runtime
from runtime import QuantizedWeight

from ..support import checkpoints

CODES, ZEROS, SCALES, GROUPS, _ = checkpoints.layer(96, 8, 4, 32)


def assert_same(weight, other):
    assert repr(weight) == repr(other)
    for name in ("scales", "zeros", "offsets", "g_idx"):
        numpy.testing.assert_array_equal(getattr(weight, name), getattr(other, name))
    numpy.testing.assert_array_equal(weight.codes(), other.codes())


@pytest.mark.parametrize("bits", [2, 4, 5, 8, 11])
@pytest.mark.parametrize("group_size", [32, 256, None])
@pytest.mark.parametrize("shuffled", [False, True])
def test_codes_come_back_and_dequantize_by_the_formula(bits, group_size, shuffled):
    codes, zeros, scales, groups, exact = checkpoints.layer(301, 7, bits, group_size, shuffled)
    weight = QuantizedWeight.from_codes(codes, scales, zeros=zeros, bits=bits, g_idx=groups)
    assert (weight.shape, weight.bits, weight.group_size, weight.offsets) == ((301, 7), bits, group_size, None)
    assert (weight.g_idx is None) == (not shuffled or group_size is None)
    numpy.testing.assert_array_equal(weight.codes(), codes)
    numpy.testing.assert_array_equal(weight.dequantize(), exact)


def test_each_expert_has_its_own_order():
    random = numpy.random.default_rng(0)
    codes, groups = random.integers(16, size=(3, 96, 8)), random.permuted(numpy.tile(GROUPS, (3, 1)), axis=1)
    scales, offsets = random.integers(1, 9, (2, 3, 3, 8)).astype("float16")
    weight, experts = QuantizedWeight.from_codes(codes, scales, offsets=offsets, g_idx=groups), [[0], [1], [2]]
    numpy.testing.assert_array_equal(weight.dequantize(), codes * scales[experts, groups] + offsets[experts, groups])
    numpy.testing.assert_array_equal(weight.g_idx, groups)


def test_awq():
    codes, zeros, scales, _, exact = checkpoints.layer(256, 24, 4, 128)
    weight = QuantizedWeight.from_awq(checkpoints.awq(codes), checkpoints.awq(zeros), scales)
    numpy.testing.assert_array_equal(weight.dequantize(), exact)


@pytest.mark.parametrize(
    ("bits", "convention"),
    [(3, "gptqmodel_3bit"), *((bits, x) for bits in (2, 3, 4, 8) for x in ("gptq", "gptq_by_field", "gptq_v2"))],
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq(bits, convention, shuffled):
    codes, zeros, scales, groups, exact = checkpoints.layer(160, 64, bits, 64, shuffled)
    packed = checkpoints.gptq(codes, zeros, bits, convention)
    weight = QuantizedWeight.from_gptq(*packed, scales, groups, bits=bits, checkpoint_format=convention)
    numpy.testing.assert_array_equal(weight.dequantize(), exact)


@pytest.mark.parametrize(("convention", "word"), [("gptq", 0x7777776F), ("gptq_by_field", 0x7777777F)])
def test_a_gptq_zero_point_of_0_leaves_its_neighbour_alone(convention, word):
    qweight, qzeros, scales = numpy.zeros((4, 8), "int32"), numpy.array([[word]], "int32"), numpy.ones((1, 8), "f2")
    weight = QuantizedWeight.from_gptq(qweight, qzeros, scales, checkpoint_format=convention)
    assert weight.zeros.tolist() == [[0, 8, 8, 8, 8, 8, 8, 8]]


def test_a_symmetric_gptq_checkpoint_stores_sevens_for_a_zero_of_eight():
    qweight, qzeros = numpy.full((4, 8), 0x76543210, "int32"), numpy.full((1, 1), 0x77777777, "int32")
    weight = QuantizedWeight.from_gptq(qweight, qzeros, numpy.ones((1, 8), "float16"), dtype="bf16")
    assert (str(weight.dtype), weight.dequantize()[:8, 0].tolist()) == ("bfloat16", [*range(-8, 0)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"codes": CODES + 1}, "from 0 to 15"),
        ({"codes": CODES - 8}, "from 0 to 15"),
        ({"codes": CODES * 1.0}, "array of integers"),
        ({"codes": CODES.tolist()}, "codes is a list"),
        ({"codes": CODES[0]}, "must be [..., K, N]"),
        ({"scales": SCALES.astype("float32")}, "Pass dtype="),
        ({"scales": SCALES * numpy.nan}, "scales holds a NaN"),
        ({"scales": SCALES.astype("float64") * 1e9, "dtype": "fp16"}, "infinite in fp16"),
        ({"scales": SCALES[:, :7]}, "need [3, 8]"),
        ({"scales": SCALES[:2]}, "Pass group_size="),
        ({"zeros": ZEROS + 0.5}, "whole numbers"),
        ({"bits": 17}, "from 2 to 16"),
        ({"group_size": 48}, "32, 64, 128, 256"),
        ({"g_idx": GROUPS % 2}, "32 rows to each of 3 groups"),
        ({"g_idx": GROUPS[1:]}, "integers of [96]"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_codes_or_factors_are_refused(change, text):
    with pytest.raises(runtime.Error, match=re.escape(text)):
        QuantizedWeight.from_codes(**{"codes": CODES, "scales": SCALES} | change)


def test_a_checkpoint_of_the_other_kind_is_refused():
    with pytest.raises(ValueError, match="AWQ's 4-bit GEMM layout"):
        QuantizedWeight.from_awq(*checkpoints.gptq(CODES, ZEROS, 4, "gptq"), SCALES)
    with pytest.raises(ValueError, match="GPTQ with bits=4"):
        QuantizedWeight.from_gptq(checkpoints.awq(CODES), checkpoints.awq(ZEROS), SCALES)


def test_a_file_gives_its_weights_back(tmp_path):
    weights = {"empty": QuantizedWeight.from_codes(CODES[:0], SCALES[:0])}
    for bits, dtype in ((3, "bf16"), (8, "fp16"), (11, "fp16")):
        codes, zeros, scales, groups, _ = checkpoints.layer(75, 5, bits, 32, shuffled=bits == 8)
        options = {"zeros": zeros, "offsets": -scales, "g_idx": groups, "bits": bits, "dtype": dtype}
        weights[f"layers.{bits}.mlp"] = QuantizedWeight.from_codes(codes, scales, group_size=32, **options)
    runtime.save_weights(tmp_path / "it", weights)
    loaded = runtime.load_weights(tmp_path / "it", library="numpy")
    assert [*loaded] == [*weights]
    for name, weight in weights.items():
        assert_same(loaded[name], weight)
    with pytest.raises(runtime.WeightFileError, match="holds 4 weights"):
        QuantizedWeight.load(tmp_path / "it", library="numpy")


def test_no_flipped_bit_gives_other_values(tmp_path):
    weight = QuantizedWeight.from_codes(CODES[:30, :2] % 8, SCALES[:1, :2], zeros=ZEROS[:1, :2] % 8, bits=3)
    weight.save(path := tmp_path / "it")
    whole, refused = path.read_bytes(), 0
    for bit in range(8 * len(whole)):
        path.write_bytes((int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little"))
        try:
            assert_same(QuantizedWeight.load(path, library="numpy"), weight)
        except runtime.WeightFileError:
            refused += 1
    assert refused > 7 * len(whole)


def write_version_1(path, version="1", **changes):
    """As the docs describe it."""
    entry = {"shape": [96, 8], "bits": 4, "group_size": 32, "has": ["codes", "zeros", "scales"]} | changes
    tensors = {
        "w.codes": checkpoints.words(CODES.T, 4).T.copy(),
        "w.scales": SCALES,
        "w.zeros": ZEROS.astype("float16"),
    }
    metadata = {"format": "cutlass-codegen quantized weights", "version": version, "weights": json.dumps({"w": entry})}
    safetensors.numpy.save_file(tensors, path, metadata)


def test_version_1_opens(tmp_path):
    write_version_1(tmp_path / "it")
    assert_same(
        QuantizedWeight.load(tmp_path / "it", library="numpy"), QuantizedWeight.from_codes(CODES, SCALES, zeros=ZEROS)
    )


@pytest.mark.parametrize(
    ("write", "text"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: (write_version_1(path), path.write_bytes(path.read_bytes()[:-9])), "is damaged"),
        (lambda path: safetensors.numpy.save_file({"qweight": SCALES}, path), "use from_awq or from_gptq"),
        (lambda path: write_version_1(path, "3"), "format version 3"),
        (lambda path: write_version_1(path, shape=[88, 8]), "is damaged"),
        (lambda path: write_version_1(path, bits=2), "is damaged"),
        (lambda path: write_version_1(path, has=["offsets"]), "is damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, write, text):
    write(tmp_path / "it")
    with pytest.raises(runtime.WeightFileError, match=text):
        runtime.load_weights(tmp_path / "it", library="numpy")
