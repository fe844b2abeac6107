"""What products with quantized weights launch, and what they refuse, against a recording driver."""

import re

import pytest

import codegen
import runtime
from codegen.config import loader
from runtime.quantized.layout import Layout

from ..support.fake_gpu import Array
from ..support.helpers import design, library_of

X, INT4 = Array(10, 512), {"a": "bf16", "b": "int4"}


def weight(*shape, bits=4, group_size=128, dtype="bf16", ordered=False):
    layout = Layout(shape, bits, group_size, ("scales", "offsets"))
    words, factors = Array(*layout.words_shape, dtype="int32"), Array(*layout.factors_shape, dtype=dtype)
    return runtime.QuantizedWeight(words, factors, Array(*shape[:-1], dtype="int32") if ordered else None, layout)


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (X, weight(512, 8, bits=9), "takes 8 at most"),
        (X, weight(512, 8, dtype="fp16"), "a is bf16, and b is quantized for fp16"),
        (X, weight(8, 512), "disagree about K"),
        (X, Array(512, 8, dtype="int8"), "may also be a quantized weight"),
        (Array(2, 3, 2, 4, 512), weight(2, 1, 2, 512, 8), "between two of its own batch axes"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(fake_gpu, a, b, text):
    with pytest.raises(runtime.Error, match=re.escape(text)):
        codegen.jit().gemm(a, b)
    assert fake_gpu.launches == []


@pytest.mark.parametrize("rows", [1, 4096])
def test_a_product_is_one_launch_that_reads_the_codes_where_they_are(fake_gpu, rows):
    w = weight(7392, 4096)
    assert codegen.jit().gemm(Array(rows, 7392), w, epilogue="gate * up").shape == (rows, 2048)
    assert [launch["b"] for launch in fake_gpu.launches] == [w._words.address]


def test_a_layer_in_activation_order_gathers_each_input_once(fake_gpu):
    w_in, w_out = weight(4, 512, 256, ordered=True), weight(4, 128, 512, ordered=True)
    codegen.jit().moe(X, w_in, w_out, Array(10, 2, dtype="int32"), Array(10, 2))
    route, gather, first, _, second, _ = fake_gpu.launches
    assert (gather["sources"], first["sources"], first["a_data"]) == (route["order"], 0, gather["target"])
    assert second["targets"] == route["order"]


def test_one_kernel_serves_every_group_of_128_or_more(fake_gpu, tmp_path):
    kernels = library_of(tmp_path, design("it", dtype=INT4, group_size=256))
    assert {kernels.plan("it", X, weight(512, 8, group_size=size)).kernel for size in (128, 256, None)} == {"it"}
    with pytest.raises(ValueError, match="this weight needs 32"):
        kernels["it"](X, weight(512, 8, group_size=32))


def test_the_yaml_of_a_missing_kernel_serves_the_call(fake_gpu, tmp_path):
    old, w = library_of(tmp_path / "old", design()), weight(512, 8, bits=6, group_size=64, ordered=True)
    with pytest.raises(runtime.NoKernelError, match="b: int4"):
        old.quantize(Array(512, 8))
    with pytest.raises(runtime.NoKernelError) as caught:
        old.gemm(X, w)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    assert library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs).gemm(X, w).shape == (10, 8)
