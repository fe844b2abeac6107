"""Attention's options and edges, through the JIT."""

import itertools
import math
import random

import pytest

import runtime

from ..support.attention import assert_attends, check, paged, qkv
from ..support.gpu import GUARD, poisoned, randn
from ..support.helpers import run_python
from ..support.scarcity import SCARCITY

pytestmark = pytest.mark.gpu


def starts_of(lengths):
    return [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize("seed", range(4))
def test_drawn_problems_match_float64(jit, torch, seed):
    draw = random.Random(seed)
    for _ in range(12):
        group = draw.choice([1, 1, 2, 3, 8])
        queries, keys = (draw.choice([1, 2, 63, 65, 128, 200, 700]) + draw.choice([0, 0, 1, 400]) for _ in "qk")
        check(
            jit,
            *qkv(draw.randint(1, 3), group * draw.randint(1, 3), queries, keys, draw.choice([64, 128]), group),
            sms=draw.choice([None, None, 1, 5]),
            causal=draw.choice([False, True, "top_left"]),
            window=draw.choice([None, None, 0, 100, (300, None), (-1, 7)]),
        )


@pytest.mark.parametrize(("d", "dv"), [(8, 8), (40, 40), (96, 200), (192, 128), (256, 256)])
def test_any_head_size(jit, torch, d, dv):
    q, k, _ = qkv(2, 3, 300, 333, d)
    check(jit, q, k, randn(2, 3, 333, dv), causal=True)


@pytest.mark.parametrize("scale", [1.0, 40.0, 0.0, -0.3])
def test_any_scale(jit, torch, scale):
    check(jit, *qkv(1, 2, 200, 300), scale=scale, causal=True)


@pytest.mark.parametrize(("layout", "out_layout"), [*itertools.product(["bhsd", "bshd"], [None, "bhsd", "bshd"])])
def test_input_and_output_layouts_are_separate(jit, torch, layout, out_layout):
    arrays = qkv(2, 4, 70, 90, group=2)
    given = [x.transpose(1, 2).contiguous() if layout == "bshd" else x for x in arrays]
    out, lse = jit.attention(*given, layout=layout, out_layout=out_layout, return_lse=True)
    assert out.is_contiguous()
    assert_attends(out.transpose(1, 2) if (out_layout or layout) == "bshd" else out, *arrays, lse)


def test_views_of_a_fused_qkv_and_a_column_major_v_are_not_copied(jit, torch):
    q, k, v = randn(2, 200, 3, 4, 64).unbind(2)
    by_columns = randn(2, 4, 64, 200).permute(0, 3, 1, 2)
    for values in (v, by_columns):
        assert jit.plan("attention", q, k, values, layout="bshd").repacks == ()
        out = jit.attention(q, k, values, layout="bshd")
        assert_attends(*(x.transpose(1, 2) for x in (out, q, k, values)))


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize("kind", ["beside NaN", "misaligned", "odd pitch", "every other column"])
def test_awkward_views(jit, torch, which, kind):
    arrays = [*qkv(2, 2, 70, 90), poisoned(2, 2, 70, 64)[0]]
    buffer = poisoned(*arrays[which].shape[:3], 129 if kind == "odd pitch" else 128)[0]
    view = {"misaligned": buffer[..., 1:65], "every other column": buffer[..., ::2]}.get(kind, buffer[..., :64])
    arrays[which] = view.copy_(arrays[which])
    jit.attention(*arrays[:3], out=arrays[3])
    assert_attends(arrays[3], *arrays[:3])
    assert (~buffer.isnan()).sum() == view.numel()


@pytest.mark.parametrize("axis", range(3))
def test_broadcast_inputs(jit, torch, axis):
    q, k, v = (x.narrow(axis, 0, 1).expand(x.shape) for x in qkv(2, 4, 5, 150, group=2))
    check(jit, q, k, v)


def test_no_offset_is_32_bit(jit, torch):
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device="cuda")
    strides = [(0, 2**31, 64, 1), (0, 64, 2**27, 1)]
    q, k, v, out = (memory.as_strided((1, 2, 17, 64), strides[i % 2], i * 2**14) for i in range(4))
    for x in (q, k, v):
        x.copy_(randn(*x.shape))
    jit.attention(q, k, v, out=out)
    assert_attends(out, q, k, v)


@pytest.mark.parametrize(
    ("rows", "expected"), [([1, 3], [0, 0, 1, 2]), ([1, 3, 5, 7], [3, 4]), ([5], [0] * 299 + [5])], ids=str
)
def test_causal_aligns_bottom_right_and_a_blind_row_is_zero(jit, torch, ints, rows, expected):
    q, k, v = (x.zero_() for x in qkv(1, 1, len(expected), len(rows)))
    out, lse = jit.attention(q, k, v + ints(rows)[:, None], causal=True, return_lse=True)
    assert (out == ints(expected)[:, None]).all()
    assert (lse.isneginf() == (ints(expected) == 0)).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("order", ["row", "col"])
def test_what_lies_beyond_a_length_is_never_used(jit, torch, ints, poison, order):
    lengths = [1, 37, 0, 128, 500, -3]
    q, k, _ = qkv(6, 2, 3, 128)
    v = randn(6, 2, 128, 64, order=order)
    for batch, length in enumerate(lengths):
        k[batch, :, max(length, 0) :] = v[batch, :, max(length, 0) :] = poison
    out, lse = jit.attention(q, k, v, kv_lengths=ints(lengths, torch.int64), causal=True, return_lse=True)
    assert_attends(out, q, k, v, lse, causal=True, lengths=[1, 37, 0, 128, 128, 0])


@pytest.mark.parametrize("window", [None, 45])
def test_a_block_may_end_at_any_key_beside_nan(jit, torch, ints, window):
    lengths = [*range(129, 257)]
    q, k, v = qkv(len(lengths), 2, 100, 256)
    for batch, length in enumerate(lengths):
        k[batch, :, length:] = v[batch, :, length:] = math.nan
    out, lse = jit.attention(q, k, v, kv_lengths=ints(lengths), window=window, return_lse=True)
    assert_attends(out, q, k, v, lse, window=window, lengths=lengths)


def test_int64_lengths_and_starts_are_clamped_and_not_cut_to_32_bits(jit, torch, ints):
    q, k, v = qkv(5, 2, 3, 128)
    lengths = ints([2**31, 2**32 + 5, -(2**32) + 5, 2**63 - 1, -(2**63)], torch.int64)
    out, lse = jit.attention(q, k, v, kv_lengths=lengths, return_lse=True)
    assert_attends(out, q, k, v, lse, lengths=[128, 128, 0, 128, 0])

    q, k, v = (x[0].transpose(0, 1) for x in qkv(1, 2, 40, 40))
    wide, clamped = ints([-(2**32) + 7, 10, 2**32 + 15], torch.int64), ints([0, 10, 40])
    got, expected = (jit.attention(q, k, v, cu_seqlens_q=x, cu_seqlens_k=x) for x in (wide, clamped))
    assert torch.equal(got, expected)


@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize(("queries", "keys", "window"), [(1, 48, 15), (3, 1000, 300), (200, 700, 37), (1, 9000, 5000)])
def test_keys_that_no_query_sees_are_never_used(jit, torch, order, queries, keys, window):
    q, k, _ = qkv(2, 2, queries, keys)
    v = randn(2, 2, keys, 64, order=order)
    for causal, dead in ((True, slice(keys - queries - window)), ("top_left", slice(queries, None))):
        stale_k, stale_v = k.clone(), v.clone()
        stale_k[:, :, dead] = stale_v[:, :, dead] = math.nan
        out, lse = jit.attention(q, stale_k, stale_v, causal=causal, window=window, return_lse=True)
        assert_attends(out, q, k, v, lse, causal=causal, window=window)


def test_empty_problems(jit, torch):
    out, lse = jit.attention(*qkv(2, 2, 5, 0), return_lse=True)
    assert (out == 0).all()
    assert lse.isneginf().all()
    assert jit.attention(*qkv(2, 2, 0, 5)).shape == (2, 2, 0, 64)
    assert jit.attention(*qkv(0, 2, 5, 5)).shape == (0, 2, 5, 64)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("aligned", [True, False])
def test_packed_sequences_do_not_touch_each_other(jit, torch, ints, causal, aligned):
    queries, keys = [0, 130, 9, 1, 260, 5, *[3] * 40], [4, 70, 33, 900, 260, 0, *[7] * 40]
    (q,), (k,), (v,) = qkv(1, 4, sum(queries) + 6, sum(keys), group=2)
    rows, columns = ([slice(*pair) for pair in itertools.pairwise(starts_of(x))] for x in (queries, keys))
    q[:, rows[2]] = k[:, columns[2]] = v[:, columns[2]] = math.nan
    out = randn(q.shape[1], 4, 64 if aligned else 65).fill_(7)[..., :64]
    starts = {"cu_seqlens_q": ints(starts_of(queries)), "cu_seqlens_k": ints(starts_of(keys))}
    _, lse = jit.attention(*(x.transpose(0, 1) for x in (q, k, v)), **starts, causal=causal, return_lse=True, out=out)
    for index in {*range(len(queries))} - {0, 2}:
        i, j = rows[index], columns[index]
        got = out.transpose(0, 1)[None, :, i]
        assert_attends(got, q[None, :, i], k[None, :, j], v[None, :, j], lse[None, :, i], causal)
    assert (out[-6:] == 7).all()


def test_starts_out_of_order_stay_in_bounds(jit, torch, ints):
    q, k, v = (randn(100, 2, 64) for _ in "qkv")
    out, buffer = poisoned(100, 2, 64)
    jit.attention(q, k, v, cu_seqlens_q=ints([-5, 80, 30, 9999]), cu_seqlens_k=ints([50, 10, 2**31 - 1, -9]), out=out)
    assert out.isfinite().all()
    assert buffer.isnan().sum() == 2 * GUARD


@pytest.mark.parametrize("page", [16, 17, 48, 256])
@pytest.mark.parametrize(("queries", "layout"), [(1, "bhsd"), (150, "bshd")])
def test_a_paged_cache(jit, torch, ints, page, queries, layout):
    q, k, v = qkv(3, 8, queries, 1024 // page * page, 128, group=4)
    lengths = [k.shape[2], 333, 1]
    *pools, table = paged(torch, k, v, page)
    table[2, 1:] = -1
    given = [x.transpose(1, 2).contiguous() if layout == "bshd" else x for x in (q, *pools)]
    options = {"layout": layout, "out_layout": "bhsd", "causal": True, "return_lse": True}
    out, lse = jit.attention(*given, page_table=table, kv_lengths=ints(lengths), **options)
    assert_attends(out, q, k, v, lse, causal=True, lengths=lengths)


@pytest.mark.parametrize("page", [1, 7])
def test_odd_pages_at_a_head_size_whose_rows_are_half_lines(jit, torch, ints, page):
    q, k, v = qkv(2, 4, 3, 301, 96, group=2)
    *pools, table = paged(torch, k, v, page)
    out = jit.attention(q, *pools, page_table=table, kv_lengths=ints([301, 100]))
    assert_attends(out, q, k, v, lengths=[301, 100])


def test_the_pages_behind_a_window_may_be_reused(jit, torch, ints):
    q, k, _ = qkv(1, 2, 1, 48)
    *pools, table = paged(torch, k, torch.ones_like(k), 16)
    for pool in pools:
        pool[table[0, :2]] = math.nan
    out = jit.attention(q, *pools, page_table=table, kv_lengths=ints([48]), causal=True, window=15)
    assert (out == 1).all()


@pytest.mark.parametrize("pool", ["one page", "repeated page", "three pages", "empty"])
@pytest.mark.parametrize("page", [3, -1, 2**32, 2**31])
def test_a_page_outside_the_pool_reads_as_zeros(jit, torch, ints, pool, page):
    q, k, v = qkv(3, 2, 1, 16)
    take = {"one page": lambda x: x[:1], "repeated page": lambda x: x[:1].expand_as(x), "empty": lambda x: x[:0]}
    pools = [take.get(pool, torch.clone)(x) for x in (k, v)]
    out = jit.attention(q[:1], *pools, page_table=ints([[0, page]], torch.int64), kv_lengths=ints([32]))
    k, v = (torch.cat([x[:1] * (pool != "empty"), torch.zeros_like(x[:1])], dim=2) for x in (k, v))
    assert_attends(out, q[:1], k, v)


def test_packed_queries_against_a_paged_cache(jit, torch, ints):
    q, k, v = qkv(2, 4, 140, 512, group=2)
    *pools, table = paged(torch, k, v, 32)
    packed = torch.cat([q[0], q[1, :, :1]], 1).transpose(0, 1)
    sequences = {"page_table": table.int(), "kv_lengths": ints([300, 511]), "cu_seqlens_q": ints([0, 140, 141])}
    out = jit.attention(packed, *pools, causal=True, **sequences).transpose(0, 1)[None]
    assert_attends(out[:, :, :140], q[:1], k[:1], v[:1], causal=True, lengths=[300])
    assert_attends(out[:, :, 140:], q[1:, :, :1], k[1:], v[1:], causal=True, lengths=[511])


def test_one_graph_serves_a_growing_cache(jit, torch, ints):
    q, k, v = qkv(2, 8, 1, 8192, 128, group=4)
    *pools, table = paged(torch, k, v, 16)
    lengths, graph = ints([1, 1]), torch.cuda.CUDAGraph()
    jit.attention(q, *pools, page_table=table, kv_lengths=lengths)
    with torch.cuda.graph(graph):
        out = jit.attention(q, *pools, page_table=table, kv_lengths=lengths)
    for now in ([1, 16], [129, 17], [8192, 3000], [2, 8191]):
        lengths.copy_(ints(now))
        graph.replay()
        assert_attends(out, q, k, v, lengths=now)


@pytest.mark.parametrize(
    ("score", "shapes"),
    [
        ("cap * tanh(s / cap)", {"cap": None}),
        ("s - slope[h] * abs(i + kv_len - q_len - j) + bias[b, h, i, j]", {"slope": (4,), "bias": (2, 1, 150, 200)}),
        ("where(keep[b, j], s * t[()], -inf)", {"keep": (2, 200), "t": (1,)}),
    ],
    ids=["soft cap", "alibi and bias", "mask"],
)
def test_score_expressions(jit, torch, score, shapes):
    operands = {name: randn(*shape, dtype="fp32") if shape else 1.5 for name, shape in shapes.items()}
    if "keep" in operands:
        operands["keep"] = operands["keep"] > 0
        operands["keep"][0] = False
    check(jit, *qkv(2, 4, 150, 200, group=2), score=score, causal=True, **operands)


def test_parts_are_merged_to_the_same_bits_every_time(jit, torch):
    q, k, v = qkv(1, 4, 1, 16384, 128, group=4)
    assert jit.plan("attention", q, k, v).schedule == "split_keys"
    first = jit.attention(q, k, v)
    assert_attends(first, q, k, v)
    assert all(torch.equal(jit.attention(q, k, v), first) for _ in range(100))


@pytest.mark.parametrize(("heads", "group", "queries", "d"), [(28, 7, 1, 128), (2, 1, 21, 40), (1, 1, 1, 256)])
def test_many_parts_each_merge_a_share(jit, torch, heads, group, queries, d):
    arrays = qkv(1, heads, queries, 20_000, d, group)
    assert jit.plan("attention", *arrays).schedule == "split_keys"
    check(jit, *arrays, causal=True)


@pytest.mark.parametrize("scarcity", SCARCITY)
def test_parts_that_cannot_all_run_at_once_merge_to_the_same_bits(arch, scarcity):
    source = """
        import sys, torch, codegen
        from tests.support.attention import qkv
        from tests.support.scarcity import SCARCITY
        jit, arrays = codegen.jit(arch=sys.argv[1]), qkv(1, 28, 1, 8192, 128, 7)
        alone = jit.attention(*arrays)
        out, (stream, crowd) = torch.full_like(alone, float("nan")), SCARCITY[sys.argv[2]]()
        torch.cuda.synchronize()
        crowd()
        jit.attention(*arrays, out=out, stream=stream)
        stream.synchronize()
        print(torch.equal(out, alone))
    """
    assert run_python(source, arch, scarcity, timeout=120) == "True"


@pytest.mark.parametrize(("length", "causal"), [(77, False), (128, False), (140, False), (197, False), (512, True)])
def test_many_short_sequences(jit, torch, length, causal):
    check(jit, *qkv(37, 12, length, length), causal=causal)


def test_two_streams_share_nothing(jit, torch):
    q, k, v = qkv(1, 140, 130, 1024)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    values = [v.fill_(1), v + 1]
    torch.cuda.synchronize()
    outs = [jit.attention(q, k, values[turn % 2], stream=streams[turn % 2]) for turn in range(100)]
    torch.cuda.synchronize()
    assert all((out == 1 + turn % 2).all() for turn, out in enumerate(outs))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("d", "causal"), [(64, False), (128, True)])
@pytest.mark.parametrize("scale", [None, 0.3, 1.0])
def test_the_error_is_at_most_twice_torchs(jit, torch, dtype, d, causal, scale):
    arrays, attend = qkv(2, 8, 1024, 1024, d, dtype=dtype), torch.nn.functional.scaled_dot_product_attention
    exact = attend(*(x.double() for x in arrays), is_causal=causal, scale=scale)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = (attend(*arrays, is_causal=causal, scale=scale) - exact).abs()
    ours = (jit.attention(*arrays, causal=causal, scale=scale) - exact).abs()
    assert ours.max() <= 2 * theirs.max()
    assert ours.mean() <= 2 * theirs.mean()


def test_a_valid_call_works_after_a_refusal(jit, torch):
    q, k, v = qkv(1, 6, 9, 9, group=3)
    with pytest.raises(runtime.ArgumentError, match="3 heads"):
        jit.attention(q[:, :3], k, v)
    check(jit, q, k, v)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_check_notices_256_of_32768_keys_missing(jit, torch, dtype):
    q, k, v = qkv(1, 4, 5, 32_768, 128, dtype=dtype)
    right, wrong = (jit.attention(q, k[:, :, start:], v[:, :, start:], return_lse=True) for start in (0, 256))
    assert_attends(right[0], q, k, v, right[1])
    for out, lse in ((wrong[0], None), (right[0], wrong[1])):
        with pytest.raises(AssertionError, match="lse of" if out is right[0] else "out of"):
            assert_attends(out, q, k, v, lse)
