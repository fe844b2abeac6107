"""Attention with sinks, masks, fp8 and latent heads, through the JIT."""

import math

import pytest

import codegen
import runtime
from runtime.epilogue import parse
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE

from ..support import reference
from ..support.attention import assert_attends, check, paged, qkv
from ..support.gpu import randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("queries", "keys"), [(1, 20_000), (300, 300), (700, 200)])
def test_sinks(jit, torch, queries, keys):
    sinks = (4 * torch.randn(16, 2, device="cuda"))[:, 0]
    sinks[:3] = torch.tensor([-math.inf, 60, -60])
    check(jit, *qkv(2, 16, queries, keys, group=8), sinks=sinks, causal=True)
    check(jit, *qkv(2, 16, queries, keys, group=8), sinks=sinks.half(), causal=True, window=127)


@pytest.mark.parametrize(("queries", "keys"), [(1, 70_001), (700, 900)])
@pytest.mark.parametrize("axes", ["bhij", "ij", "bj", "hi"])
def test_a_mask_broadcasts_and_hides_a_nan_in_k(jit, torch, queries, keys, axes):
    sizes = zip("bhij", (2, 4, queries, keys), strict=True)
    shape = [size if axis in axes else 1 for axis, size in sizes][2 * (axes == "ij") :]
    mask, (q, k, v) = torch.rand(shape, device="cuda") < 0.7, qkv(2, 4, queries, keys, 128, group=2)
    spoilt = k.clone()
    if "j" in axes:
        mask[..., 100:400], mask[..., 512:768] = False, True
        spoilt[:, :, 100:400] = math.nan
    for given in (mask, mask.expand(2, 4, queries, keys).mT.contiguous().mT, jit.block_mask(mask)):
        out, lse = jit.attention(q, spoilt, v, mask=given, causal=True, return_lse=True)
        assert_attends(out, q, k, v, lse, mask=mask, causal=True)


@pytest.mark.parametrize("block", [(128, 128), (48, 100)])
def test_a_mask_may_be_given_by_blocks(jit, torch, block):
    q, k, v = qkv(1, 4, 1000, 1100, 128)
    blocks = torch.rand(4, -(-1000 // block[0]), -(-1100 // block[1]), device="cuda") < 0.25
    blocks[:, 1] = False
    mask = blocks.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[:, :1000, :1100]
    out = jit.attention(q, k, v, mask=jit.block_mask(blocks, block=block), sms=5)
    assert_attends(out, q, k, v, mask=mask)
    assert (out[:, :, block[0] : 2 * block[0]] == 0).all()


@pytest.mark.parametrize(("queries", "top", "dtype"), [(1, 2048, "int32"), (333, 70, "int64"), (5, 0, "int32")])
def test_indices_are_the_only_keys_seen(jit, torch, queries, top, dtype):
    q, k, v = qkv(2, 4, queries, 5000, 128, group=2)
    indices = torch.randint(-500, 5500, (2, top, queries), device="cuda", dtype=getattr(torch, dtype)).mT
    indices[0, 0] = -1
    spare = torch.zeros(2, queries, 5001, dtype=torch.bool, device="cuda")
    mask = spare.scatter(2, indices.long().clamp(-1, 5000) % 5001, True)[:, None, :, :5000]
    assert_attends(jit.attention(q, k, v, indices=indices, causal=True), q, k, v, mask=mask, causal=True)


def test_blocks_that_are_all_false_are_never_read(jit, torch):
    q, k, v = qkv(1, 2, 200, 1024, 128)
    mask = torch.arange(1024, device="cuda") // 256 % 2 == 0
    out = jit.attention(q, k, v.masked_fill(~mask[:, None], math.nan), mask=mask)
    assert_attends(out, q, k, v, mask=mask)


@pytest.mark.parametrize(("queries", "layout", "page"), [(1, "bhsd", 16), (150, "bshd", 48)])
def test_an_fp8_cache_with_a_scale_for_each_head(jit, torch, ints, queries, layout, page):
    q, *wide = qkv(3, 8, queries, 2400, 128, group=4)
    k, v = ((8 * x).to(torch.float8_e4m3fn) for x in wide)
    k_scale, v_scale = torch.tensor([0.1, 0.2], device="cuda").view(1, 2, 1, 1), randn(1, dtype="fp32")
    exact, lengths = (k.double() * k_scale, v.double() * v_scale), [2400, 333, 1]
    for x in (k, v):
        x.view(torch.uint8)[1, :, 333:] = 0x7F  # NaN
    out = jit.attention(q, runtime.Scaled(k, k_scale), runtime.Scaled(v, v_scale), kv_lengths=ints(lengths))
    assert_attends(out, q, *exact, lengths=lengths)

    *pools, table = paged(torch, k, v, page)
    arrays = q, *pools, k_scale
    *given, k_scale = (x.transpose(1, 2).contiguous() if layout == "bshd" else x for x in arrays)
    cache = runtime.Scaled(given[1], k_scale), runtime.Scaled(given[2], v_scale)
    options = {"layout": layout, "out_layout": "bhsd", "causal": True, "page_table": table, "kv_lengths": ints(lengths)}
    assert_attends(jit.attention(given[0], *cache, **options), q, *exact, causal=True, lengths=lengths)


@pytest.mark.parametrize(("batch", "page", "sms"), [(2, 16, None), (40, 4, 7), (64, 128, None), (3, 48, 5)])
def test_decoding_from_fp8_with_a_window_sinks_and_uneven_lengths(torch, ints, batch, page, sms):
    kernels, (q, *wide) = codegen.jit(), qkv(batch, 8, 3, 3072, 128, group=4)
    k, v = (x.to(torch.float8_e4m3fn) for x in wide)
    exact, lengths = (k.double(), v.double()), [3072, 0, 1301, 2][:batch] + [3072 - 3 * x for x in range(batch - 4)]
    for row, length in enumerate(lengths):
        k.view(torch.uint8)[row, :, length:] = v.view(torch.uint8)[row, :, length:] = 0x7F  # NaN
    *pools, table = paged(torch, k, v, page)
    cache = {"page_table": table, "kv_lengths": ints(lengths), "sms": sms}
    assert "_16x" in kernels.plan("attention", q, *pools, **cache).kernel
    for options in ({}, {"window": 700, "sinks": 3 * randn(8)}):
        out, lse = kernels.attention(q, *pools, causal=True, return_lse=True, **cache, **options)
        assert_attends(out, q, *exact, lse, causal=True, lengths=lengths, **options)


def test_every_finite_fp8_value_is_widened_exactly(jit, torch):
    codes = torch.arange(256, device="cuda").to(torch.uint8).view(2, 1, 1, 128)
    v = torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn)
    assert torch.equal(jit.attention(randn(2, 1, 1, 128), v, v), v.bfloat16())


@pytest.mark.parametrize("form", ["view", "pair", "apart"])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (128, 2), (5, 90)])
def test_latent_attention_on_pages(torch, ints, form, heads, queries):
    jit, lengths = codegen.jit(), [4096, 333, 0, 65]
    q, k, _ = qkv(4, heads, queries, 4096, 576, group=heads)
    spoilt = k.clone()
    spoilt[1, :, 333:] = math.nan
    pool, _, table = paged(torch, spoilt, spoilt, 64 if queries < 3 else 16)
    keys, values = pool, pool[..., :512] if form == "view" else pool[..., :512].contiguous()
    keys = (values, pool[..., 512:].contiguous()) if form == "pair" else keys
    options = {"causal": True, "scale": 0.07}
    out, lse = jit.attention(q, keys, values, page_table=table, kv_lengths=ints(lengths), return_lse=True, **options)
    assert_attends(out, q, k, k[..., :512], lse, lengths=lengths, **options)


def test_a_latent_v_that_starts_elsewhere_in_k_is_read_on_its_own(torch):
    q, k, _ = qkv(2, 8, 70, 300, 576, group=8)
    for v in (k[..., :512], k[..., 64:], k[..., :512]):
        check(codegen.jit(), q, k, v, window=(100, 30))


def test_a_sink_takes_its_share_of_the_weight(jit, torch):
    q, k, v = (x.fill_(value) for x, value in zip(qkv(1, 1, 1, 3), (0, 0, 1), strict=True))
    out, lse = jit.attention(q, k, v, sinks=torch.tensor([math.log(5)], device="cuda"), return_lse=True)
    assert (out == 3 / 8).all()
    assert lse.item() == pytest.approx(math.log(8))


def test_a_scores_operand_may_still_be_named_sinks(jit):
    check(jit, *qkv(1, 2, 70, 90), score="s + sinks[j]", sinks=randn(90))


@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (1, 8), (300, 8)])
def test_an_fp8_q_with_one_scale_or_one_for_each_head(torch, ints, queries, heads):
    kernels, lengths = codegen.jit(), [700, 333]
    q, k, v = ((8 * x).to(torch.float8_e4m3fn) for x in qkv(2, 8, queries, 700, 128, group=4))
    scales = [torch.rand(1, count, 1, 1, device="cuda") / 8 for count in (heads, 2, 1)]
    exact = [x.double() * scale for x, scale in zip((q, k, v), scales, strict=True)]
    for x in (k, v):
        x.view(torch.uint8)[1, :, 333:] = 0x7F  # NaN
    out = kernels.attention(*map(runtime.Scaled, (q, k, v), scales), causal=True, kv_lengths=ints(lengths))
    problem = reference.Attention(*exact, "e4m3", window_of(True, None), None, parse(None, SCORE), {}, lengths)
    assert out.dtype == torch.bfloat16
    assert problem.worst(out)[0].ratio <= 1
    with pytest.raises(runtime.DeviceError, match="a q of e4m3 needs the kernels of sm_90a"):
        codegen.jit(arch="sm_90").attention(q, k, v)


def test_a_long_fp8_prompt_has_its_v_widened_once(torch, ints):
    kernels, lengths = codegen.jit(), [2900, 1333]
    q, k, v = ((8 * x).to(torch.float8_e4m3fn) for x in qkv(2, 16, 3000, 2900, 128, group=4))
    exact, scale = [x.double() / 8 for x in (q, k, v)], torch.tensor(1 / 8, device="cuda")
    v.view(torch.uint8)[1, :, 1333:] = 0x7F  # NaN
    arrays = [runtime.Scaled(x, scale) for x in (q, k, v)]
    assert "wide_v" in kernels.plan("attention", *arrays, kv_lengths=ints(lengths)).kernel
    problem = reference.Attention(*exact, "e4m3", window_of(False, None), None, parse(None, SCORE), {}, lengths)
    assert problem.worst(kernels.attention(*arrays, kv_lengths=ints(lengths)))[0].ratio <= 1


def test_packed_fp8_prompts_share_one_widened_v(torch, ints):
    kernels, scale = codegen.jit(), torch.tensor(1 / 8, device="cuda")
    q, k, v = ((8 * x).to(torch.float8_e4m3fn) for x in qkv(1, 16, 6000, 6000, 128, group=4))
    arrays = [runtime.Scaled(x[0].transpose(0, 1), scale) for x in (q, k, v)]
    starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([0, 3333, 6000]))
    assert "wide_v" in kernels.plan("attention", *arrays, **starts).kernel
    out = kernels.attention(*arrays, **starts).transpose(0, 1)[None]
    for part in (slice(3333), slice(3333, None)):
        exact = [x[:, :, part].double() / 8 for x in (q, k, v)]
        problem = reference.Attention(*exact, "e4m3", window_of(False, None), None, parse(None, SCORE), {}, None)
        assert problem.worst(out[:, :, part])[0].ratio <= 1
