"""`Scaled`, and what a call with scales asks for, as far as they need no GPU."""

import dataclasses

import ml_dtypes
import numpy
import pytest

import codegen
import runtime
from codegen.config import loader
from codegen.errors import ConfigError
from runtime import Scaled
from runtime.dtypes import dtype_name

from ..support.fake_gpu import Array
from ..support.float4 import random_bytes
from ..support.helpers import design, library_of

BLOCKS = {"dtype": "e4m3", "scales": {"a": [1, 128], "b": [128, 128]}}


def scaled(values, scales, block=None, dtype="e4m3", scale_dtype="fp32"):
    return Scaled(Array(*values, dtype=dtype), Array(*scales, dtype=scale_dtype), block)


@pytest.mark.parametrize(
    ("values", "scales", "block"),
    [
        ((576, 7168), (5, 56), (128, 128)),
        ((9, 300), (9, 3), (1, 128)),
        ((4, 9, 300), (9, 1), (1, -1)),
        ((9, 300), (300,), (-1, 1)),
        ((9, 300), (), (-1, -1)),
        ((4, 9, 300), (4, 1, 1), (-1, -1)),
    ],
)
def test_the_block_follows_from_the_shapes(values, scales, block):
    assert scaled(values, scales).block == block


@pytest.mark.parametrize(
    ("values", "scales", "block", "said"),
    [
        ((300, 512), (4, 4), None, r"\[3, 4\] for \(128, 128\).*pass block="),
        ((256, 512), (256,), None, r"\[256, 1\] for \(1, -1\)"),
        ((576, 256), (4, 2), (128, 128), r"They would be \[5, 2\] for \(128, 128\)\.$"),
        ((4, 8, 256), (3, 8, 2), None, r"\[4, 8, 2\] for \(1, 128\)"),
        ((8, 256), (1, 8, 2), None, "do not fit"),
        ((256,), (2,), None, "two axes or more"),
        ((8, 256), (8, 2), 128, "two sizes"),
        ((8, 256), (8, 2), (0, 128), "two sizes"),
    ],
)
def test_scales_that_do_not_fit_are_refused_with_those_that_would(values, scales, block, said):
    with pytest.raises(runtime.ArgumentError, match=said):
        scaled(values, scales, block)


def test_the_wrong_types_are_refused():
    with pytest.raises(runtime.ArgumentTypeError, match="the values are bf16"):
        scaled((8, 128), (8, 1), dtype="bf16")
    with pytest.raises(runtime.ArgumentTypeError, match="float8_e8m0fnu"):
        scaled((8, 128), (8, 1), scale_dtype="uint8")
    with pytest.raises(runtime.ArgumentTypeError, match="scales must be an array"):
        Scaled(Array(8, 128, dtype="e4m3"), 0.5)


@pytest.mark.parametrize("scale_type", [numpy.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu])
def test_dequantizing_and_turning(scale_type):
    random = numpy.random.default_rng(0)
    values = random.integers(-8, 9, (2, 7, 5)).astype(ml_dtypes.float8_e4m3fn)
    scales = 2.0 ** random.integers(-3, 4, (2, 3, 2))
    expected = values.astype(float) * numpy.kron(scales, numpy.ones((3, 4)))[:, :7, :5]
    x = Scaled(values, scales.astype(scale_type), (3, 4))
    assert (x.dequantize() == expected).all()
    assert (x.mT.dequantize() == expected.swapaxes(1, 2)).all()
    assert numpy.shares_memory(x.mT.scales, x.scales)
    by_column = Scaled(values[0], numpy.arange(5, dtype=numpy.float32))
    assert (by_column.T.dequantize() == (values[0].astype(float) * numpy.arange(5)).T).all()


@pytest.mark.parametrize(
    ("a_scales", "w_scales", "epilogue", "words"),
    [
        ((64, 4), (3, 4), None, "a1x128_b128x128"),
        ((64, 4), (384, 4), None, "a1x128_b128x1_"),
        ((64, 4), (3, 4), "gate * up", "a1x128_b128x1_"),  # up starts at column 192
        ((64, 1), (384, 1), None, "a1xK_bKx1"),
        ((), (), None, "a1xK_bKx1"),
    ],
)
def test_the_jit_takes_the_cheapest_kind_of_kernel_and_copies_nothing(fake_gpu, a_scales, w_scales, epilogue, words):
    a, w = scaled((64, 512), a_scales), scaled((384, 512), w_scales)
    report = codegen.jit().plan("gemm", a, w.T, epilogue=epilogue)
    assert words in report.kernel
    assert report.repacks == ()


def test_a_kernel_for_small_blocks_serves_larger_ones_and_not_the_reverse(fake_gpu, tmp_path):
    kernels = library_of(tmp_path / "blocks", design(**BLOCKS))
    for a_scales, w_scales in (((64, 4), (4, 4)), ((64, 1), ()), ((1, 2), (2, 2))):
        assert kernels.gemm(scaled((64, 512), a_scales), scaled((512, 512), w_scales).T).shape == (64, 512)
    a, w = scaled((64, 512), (64, 4)), scaled((512, 512), (512, 4)).T
    with pytest.raises(runtime.ArgumentError, match="has the scales"):
        kernels["kernel"](a, w)
    with pytest.raises(runtime.NoKernelError) as caught:
        kernels.gemm(a, w)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    assert library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs).gemm(a, w).shape == (64, 512)


def test_scales_that_no_product_takes_are_refused(fake_gpu):
    jit, a = codegen.jit(), scaled((64, 512), (64, 4))
    with pytest.raises(runtime.ArgumentError, match=r"every 1 along K.*turned the wrong way"):
        jit.gemm(a, scaled((512, 512), (512, 1)))
    with pytest.raises(runtime.ArgumentError, match="every 32 along K"):
        jit.gemm(scaled((64, 512), (64, 16)), scaled((512, 512), ()))
    with pytest.raises(runtime.ArgumentTypeError, match="a is bf16 and b is e4m3"):
        jit.gemm(Array(64, 512), scaled((512, 512), ()))
    with pytest.raises(runtime.ArgumentTypeError, match="only scales"):
        jit.gemm(Array(64, 512), Array(512, 8), epilogue="acc * s[n]", s=Array(8, dtype="e8m0"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("dtype: bf16, scales: {a: row}", "two 8-bit matrices"),
        ("dtype: e4m3, scales: {a: [1, 32]}", "32 along K"),
        ("dtype: e4m3, scales: {b: row}", "1 along K"),
        ("dtype: e4m3, scales: {a: 1x128}, tile: 128x128x64", "must be 128"),
        ("dtype: e4m3, scales: {a: 1x128}, layout: {b: row}", "need b: col"),
        ("dtype: {a: bf16, b: nvfp4}, group_size: 32", "groups of 16"),
    ],
)
def test_a_config_is_told_what_is_wrong(tmp_path, keys, said):
    (tmp_path / "tiles.yaml").write_text(f"kernels:\n  - {{name: x, op: gemm, {keys}}}")
    with pytest.raises(ConfigError, match=said):
        loader.load(tmp_path / "tiles.yaml")


@pytest.mark.parametrize("kind", ["row-major blocks", "nvfp4"])
def test_the_yaml_of_a_missing_kernel_serves_the_call(fake_gpu, tmp_path, kind):
    arrays = scaled((9, 256), (9, 2)), scaled((256, 512), (2, 4))
    if kind == "nvfp4":
        weight = runtime.QuantizedWeight.from_nvfp4(random_bytes(8, 128), random_bytes(8, 16, high=99), multiplier=1.0)
        parts = {key: getattr(weight, key) for key in ("_words", "_factors", "_multipliers")}
        fakes = {key: Array(*x.shape, dtype=dtype_name(x.dtype)) for key, x in parts.items()}
        arrays = Array(9, 256), dataclasses.replace(weight, **fakes)
    with pytest.raises(runtime.NoKernelError) as caught:
        library_of(tmp_path / "old", design()).gemm(*arrays)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    assert library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs).gemm(*arrays).shape[0] == 9


def test_one_row_has_the_same_blocks_as_many(fake_gpu):
    out = scaled((1, 512), (1, 4))
    assert codegen.jit().to_scaled(Array(1, 512), out=out) is out
    with pytest.raises(runtime.ArgumentError, match="out has the block"):
        codegen.jit().to_scaled(Array(1, 512), (1, 64), out=out)


def test_a_layer_of_experts_needs_the_kernels_that_its_errors_name(fake_gpu, tmp_path):
    def weight(n, k):
        arrays = Array(4, k, n, dtype="e4m3", strides=(n * k, 1, k)), Array(4, k // 128, n // 128, dtype="fp32")
        return Scaled(*arrays)

    arrays = Array(9, 256), weight(512, 256), weight(256, 256), Array(9, 2, dtype="int32"), Array(9, 2)
    options, entries = {"weigh": "input", "output": "acc + bias[e, n]", "bias": Array(4, 256)}, ""
    kernels = library_of(tmp_path / "0", design())
    for step in "12":
        with pytest.raises(runtime.NoKernelError) as caught:
            kernels.moe(*arrays, **options)
        entries += str(caught.value).split("config:")[1]
        (tmp_path / "tiles.yaml").write_text("kernels:" + entries)
        kernels = library_of(tmp_path / step, *loader.load(tmp_path / "tiles.yaml").designs)
    assert kernels.moe(*arrays, **options).shape == (9, 256)
