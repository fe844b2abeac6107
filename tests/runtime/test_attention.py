"""What an attention call launches, and what it refuses, against a recording driver."""

import math
import re

import pytest

import codegen
import runtime
from codegen.config import loader
from codegen.errors import ConfigError

from ..support.fake_gpu import Array
from ..support.helpers import design, library_of


@pytest.fixture
def jit(fake_gpu):
    return codegen.jit()


def arrays(**changes):
    return {"q": Array(2, 6, 10, 64), "k": Array(2, 2, 20, 64), "v": Array(2, 2, 20, 64)} | changes


def attend(library, q, k, v, **options):
    return library(q, k, v, **options)


def ints(*shape):
    return Array(*shape, dtype="int32")


OUT = Array(2, 6, 10, 64)
PACKED = {"q": Array(10, 6, 64), "cu_seqlens_q": ints(3)}


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        ({"q": Array(2, 3, 10, 64)}, ValueError, "3 heads, which is not a multiple of the 2"),
        ({"q": Array(64)}, ValueError, "must be [batch, heads, sequence, d]"),
        ({"q": Array(6, 10, 64)}, ValueError, "A packed q needs cu_seqlens_q"),
        ({"q": Array(2, 6, 10, 64, dtype="fp16")}, TypeError, "fp16, bf16 and bf16"),
        ({"q": Array(2, 6, 10, 32)}, ValueError, "head size 32 and k has 64"),
        ({"q": Array(3, 6, 10, 64)}, ValueError, "a batch of 3, and k a batch of 2"),
        ({"v": Array(2, 2, 20, 60)}, ValueError, "multiple of 8, up to 256"),
        ({"v": Array(2, 2, 21, 64)}, ValueError, "[2, 2, 21]"),
        ({"v": 1.0}, TypeError, "v must be an array"),
        ({"layout": "sbhd"}, ValueError, "layout must be 'bhsd' or 'bshd'"),
        ({"causal": "yes"}, ValueError, "causal must be"),
        ({"window": (1, 2, 3)}, ValueError, "window must be"),
        ({"window": -2}, ValueError, "window must be"),
        ({"window": 1.5}, ValueError, "window must be"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a Python number"),
        ({"kv_lengths": Array(2)}, TypeError, "int32 or int64"),
        ({"kv_lengths": [3, 4]}, TypeError, "kv_lengths must be an array on the GPU"),
        ({"kv_lengths": ints(3)}, ValueError, "kv_lengths a batch of 3"),
        ({"page_table": ints(2)}, ValueError, "[batch, pages]"),
        ({"page_table": ints(2, 1), "cu_seqlens_k": ints(3)}, ValueError, "use kv_lengths"),
        ({"cu_seqlens_q": ints(3)}, ValueError, "[tokens, heads, d]"),
        ({"score": "acc"}, ValueError, "must use 's'"),
        ({"score": "s + x[j, i]", "x": Array(20, 10)}, ValueError, "in that order"),
        ({"score": "s + x[h]"}, TypeError, "needs the operand 'x'"),
        ({"score": "s + x[h]", "x": Array(2)}, ValueError, "x[h] needs [6]"),
        ({"score": "s + x[i]", "x": Array(10), **PACKED}, ValueError, "packed by cu_seqlens_q"),
        ({"score": "s * scale"}, ValueError, "'scale' is reserved"),
        ({"dropout_p": 0.1}, TypeError, "unexpected argument 'dropout_p'"),
        ({"dropout": 0.1}, TypeError, "dropout needs seed="),
        ({"dropout": 1.5, "seed": 1}, ValueError, "must be from 0 to 1"),
        ({"dropout": 0.1, "seed": ints(1)}, TypeError, "an int64 array of one element"),
        ({"out": Array(2, 10, 6, 64)}, ValueError, "the result has [2, 6, 10, 64]"),
        ({"out": Array(2, 6, 10, 64, dtype="fp32")}, TypeError, "out is fp32"),
        ({"out": OUT, "q": OUT}, ValueError, "out overlaps q"),
        ({"out": (OUT, Array(2, 6, 10, dtype="fp32"))}, ValueError, "needs return_lse=True"),
        ({"out": (OUT, Array(2, 6, 10)), "return_lse": True}, TypeError, "lse is bf16"),
        (
            {"out": (OUT, Array(2, 6, 10, dtype="fp32", address=OUT.address)), "return_lse": True},
            ValueError,
            "lse overlaps out",
        ),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(jit, fake_gpu, changes, kind, text):
    with pytest.raises(kind, match=re.escape(text)) as caught:
        attend(jit.attention, **arrays(**changes))
    assert isinstance(caught.value, runtime.Error)
    assert fake_gpu.launches == []
    assert attend(jit.attention, **arrays()).shape == (2, 6, 10, 64)


def test_the_log_sum_exp_is_allocated_unless_it_is_given(jit, fake_gpu):
    for out in (None, OUT, (OUT, Array(2, 6, 10, dtype="fp32"))):
        result, lse = attend(jit.attention, **arrays(), out=out, return_lse=True)
        assert (lse.shape, lse.dtype) == ((2, 6, 10), "fp32")
        assert (fake_gpu.launches[-1]["out"], fake_gpu.launches[-1]["lse"]) == (result.address, lse.address)


def test_decoding_packs_a_groups_heads_and_splits_the_keys(jit, fake_gpu):
    jit.attention(Array(1, 32, 1, 128), Array(1, 8, 32768, 128), Array(1, 8, 32768, 128))
    (launch,) = fake_gpu.launches
    assert (launch["pack"], launch["head_tiles"], launch["blocks"] >= 64) == (4, 8, True)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"kv_lengths": ints(1)}])
def test_scratch_grows_with_the_sms_and_not_the_problem(jit, options):
    for length in (1000, 100_000, 10_000_000):
        x = Array(1, 3, length, 128)
        for sms in (10, 132):
            assert jit.plan("attention", x, x, x, sms=sms, **options).scratch_bytes <= sms * 4 * 128 * 132 * 4


def test_a_named_kernel_brings_its_mask_and_score(fake_gpu, tmp_path):
    kernels = library_of(tmp_path, design("it", "attention", head_dim=64, causal=True, score="cap * tanh(s / cap)"))
    attend(kernels["it"], **arrays(), cap=30)
    attend(kernels["it"], **arrays(), cap=50, causal=False, window=[5, 7])
    assert [(x["right"], x["x_cap"]) for x in fake_gpu.launches] == [(0, 30), (7, 50)]
    with pytest.raises(runtime.ArgumentError, match="has head_dim_v 64, not 128"):
        attend(kernels["it"], **arrays(v=Array(2, 2, 20, 128)), cap=30)


def test_the_yaml_of_a_missing_kernel_serves_the_call(fake_gpu, tmp_path):
    call = arrays(v=Array(2, 2, 20, 128), score="where(keep[i, j], s, -inf)", keep=Array(10, 20, dtype="bool"))
    with pytest.raises(runtime.NoKernelError) as caught:
        attend(library_of(tmp_path / "old", design()).attention, **call)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    kernels = library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs)
    assert attend(kernels.attention, **call).shape == (2, 6, 10, 128)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"mask": Array(10, 21, dtype="bool")}, r"must broadcast to \[2, 6, 10, 20\]"),
        ({"mask": Array(10, 20)}, "must be booleans"),
        ({"indices": Array(2, 9, 4, dtype="int32")}, r"must be \[2, 10, top\]"),
        ({"indices": Array(2, 10, 4)}, "must be an int32 or int64"),
        ({"indices": Array(2, 10, 4, dtype="int64"), "mask": Array(20, dtype="bool")}, "both say which keys"),
        ({"sinks": Array(2)}, r"must be \[6\]"),
        ({"sinks": 0.5}, "must be an array"),
        ({"k": runtime.Scaled(Array(2, 2, 20, 128, dtype="e4m3"), Array(20, 1))}, r"or \[1, 2, 1, 1\] for its heads"),
        ({"k": Array(2, 2, 20, 128)}, "k and v may both be e4m3"),
    ],
)
def test_bad_masks_sinks_and_scales_are_refused(jit, options, said):
    cache = Array(2, 2, 20, 128, dtype="e4m3")
    with pytest.raises((runtime.ArgumentError, runtime.ArgumentTypeError), match=said):
        jit.attention(Array(2, 6, 10, 128), options.pop("k", cache), cache, **options)


def test_indices_are_served_by_the_kernel_that_takes_a_mask(jit):
    arrays, indices = [Array(1, 2, 300, 64)] * 3, Array(300, 16, dtype="int64")
    masked = jit.plan("attention", *arrays, mask=Array(300, 300, dtype="bool"))
    assert jit.plan("attention", *arrays, indices=indices).kernel == masked.kernel


def test_the_portable_kernel_refuses_a_wide_head_by_name(fake_gpu):
    with pytest.raises(runtime.DeviceError, match="heads of 512 needs sm_90a"):
        codegen.jit(arch="sm_90").attention(*[Array(1, 2, 30, 512)] * 3)


def test_a_config_with_a_wide_head_is_told_the_architecture(tmp_path):
    (tmp_path / "tiles.yaml").write_text("kernels: [{name: k, op: attention, dtype: bf16, head_dim: 576, arch: sm_80}]")
    with pytest.raises(ConfigError, match="over 256 need sm_90a"):
        loader.load(tmp_path / "tiles.yaml")


def test_a_prepared_mask_must_fit_the_call(jit):
    arrays, mask = [Array(1, 2, 300, 64)] * 3, jit.block_mask(Array(3, 2, dtype="bool"), block=(128, 128))
    with pytest.raises(runtime.ArgumentError, match=r"in blocks of \(128, 128\) must broadcast to \[1, 2, 3, 3\]"):
        jit.attention(*arrays, mask=mask)


@pytest.mark.parametrize(
    ("length", "tile"), [(77, "128x80"), (128, "128x128_shallow"), (197, "128x208"), (256, "128x128")]
)
def test_an_encoder_gets_a_block_that_fits_its_length(jit, length, tile):
    assert jit.plan("attention", *[Array(64, 12, length, 64)] * 3).kernel == f"bf16_d64_{tile}"


def test_one_model_compiles_at_most_three_kernels(jit, fake_gpu):
    for queries in (1, 7, 64, 500, 8192):
        for keys in (queries, 3000, 32768):
            for causal in (False, True):
                jit.attention(Array(2, 8, queries, 128), Array(2, 2, keys, 128), Array(2, 2, keys, 128), causal=causal)
    assert len(fake_gpu.compiled) <= 3


@pytest.mark.parametrize(("batch", "page"), [(1, 4), (40, 4), (64, 16), (3, 48), (300, 128)])
def test_an_fp8_cache_is_decoded_by_the_kernel_of_16_rows(fake_gpu, batch, page):
    def kernel(queries, **options):
        pool, table = Array(9000, 2, page, 128, dtype="e4m3"), Array(batch, 3072 // page, dtype="int32")
        q, lengths = Array(batch, 8, queries, 128), Array(batch, dtype="int32")
        return codegen.jit(**options).plan("attention", q, pool, pool, page_table=table, kv_lengths=lengths).kernel

    assert ["_16x" in x for x in (kernel(1), kernel(3), kernel(2000), kernel(1, invariant=True))] == [1, 1, 0, 0]


def test_packed_sequences_share_one_widened_v(jit):
    q, cache, starts = Array(2**17, 32, 128, dtype="e4m3"), Array(2**17, 8, 128, dtype="e4m3"), ints(33)
    plan = jit.plan("attention", q, cache, cache, cu_seqlens_q=starts, cu_seqlens_k=starts)
    assert "wide_v" in plan.kernel
    assert 2**28 <= plan.scratch_bytes < 2**29
