"""Epilogue programs on the GPU: every way to finish one, and each feature against torch's own arithmetic."""

import math
import pickle

import pytest

import runtime
from runtime.core.archs import HOPPER

from ..support import programs
from ..support.gpu import poisoned, randn
from .test_matrix import assert_verified

pytestmark = pytest.mark.gpu


def assert_near(got, exact, bits=8):
    """Within a rounding to this many bits, of an element or of a typical one."""
    assert got.shape == exact.shape
    assert ((got.double() - exact).abs() <= 2.0**-bits * (exact.abs() + exact.abs().mean())).all()


def operands(m, n, k=64):
    a, b = randn(m, k, scale=k**-0.25), randn(k, n, order="col", scale=k**-0.25)
    return a, b, a.double() @ b.double()


@pytest.mark.parametrize("index", range(len(programs.HOPPER_KERNELS)))
def test_a_kernel_matches_float64_on_awkward_shapes(arch, index, tmp_path):
    designs = programs.designs(arch)
    assert_verified(designs[index] if index < len(designs) else pytest.skip("is Hopper's own"), tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_matches_float64(arch, seed, tmp_path):
    assert_verified(programs.random_design(seed + 100 * (arch != HOPPER), arch), tmp_path)


@pytest.mark.parametrize("shape", [(2100, 2200, 64), (33, 4096, 4096)])
def test_a_residual_is_kept_in_place_with_its_norm(jit, shape):
    a, b, acc = operands(*shape)
    residual, gamma = randn(*acc.shape), randn(acc.shape[1])
    h, (out, guarded) = acc + residual, poisoned(*acc.shape)
    given = {"carried": residual, "out": out}
    result = jit.gemm(a, b, epilogue=programs.RESIDUAL, residual=residual, gamma=gamma, out=given)
    assert (result._fields, result.out is out, result.carried is residual) == (("out", "carried", "ss"), True, True)
    assert_near(out, h * gamma), assert_near(residual, h), assert_near(result.ss, (h * h).sum(1), 16)
    assert guarded.isnan().sum() == guarded.numel() - out.numel()
    assert pickle.loads(pickle.dumps(result)).ss.equal(result.ss)


@pytest.mark.parametrize("splits", [3, 6])
def test_an_output_in_place_is_updated_once_where_several_sms_finish_a_tile(jit, splits):
    (a, b, acc), y = operands(64, 256, 8192), randn(64, 256)
    expected = acc + y
    jit.gemm(a, b, epilogue="y[m, n] = acc + before[m, n]; acc", before=y, out={"y": y}, splits=splits)
    assert_near(y, expected)


def test_an_index_may_count_from_the_start_of_a_group(jit, torch, ints):
    x, w, table, y = randn(70, 64), randn(2, 64, 32), randn(50, 32), poisoned(2, 50, 32)[0]
    source = "y[e, m - start[e], n] = acc * table[m - start[e], n]"
    jit.grouped_gemm(x, w, ints([20, 70]), epilogue=source, start=ints([0, 20]), table=table, out={"y": y})
    assert_near(y[0, :20], x[:20].double() @ w[0].double() * table[:20])
    assert_near(y[1], x[20:].double() @ w[1].double() * table)
    assert y[0, 20:].isnan().all()


@pytest.mark.parametrize("quantized", [False, True])
def test_rope_writes_a_paged_cache_and_skips_padding(jit, torch, quantized):
    a, b, _ = operands(2 * 70, 6144, 128)
    b = jit.quantize(b) if quantized else b
    acc = a.double() @ (b.dequantize() if quantized else b).double()
    pos, slot = torch.randint(99, (2, 70), device="cuda"), torch.randperm(200, device="cuda")[:140].view(2, 70)
    slot[1, 60:], slot[0, 0] = -1, 200
    c, s, cache = randn(99, 128, dtype="fp32"), randn(99, 128, dtype="fp32"), poisoned(200, 2, 1024)[0]
    given = {"keys": cache[:, 0], "values": cache[:, 1]}
    result = jit.gemm(a.view(2, 70, -1), b, epilogue=programs.ROPE, c=c, s=s, pos=pos, slot=slot, out=given)

    heads, pos, slot = acc[:, :5120].view(140, 40, 128), pos.view(-1, 1), slot.view(-1)
    turned = heads * c[pos] + torch.cat([-heads[..., 64:], heads[..., :64]], -1) * s[pos]
    assert_near(result.out.view(140, -1), torch.cat([turned.flatten(1), acc[:, 5120:]], 1), 7)
    kept, expected = (slot >= 0) & (slot < 200), torch.full_like(cache, math.nan)
    expected[slot[kept]] = result.out.view(140, -1)[kept, 4096:].view(-1, 2, 1024)
    torch.testing.assert_close(cache, expected, rtol=0, atol=0, equal_nan=True)


def test_fp8_comes_with_the_scales_that_undo_it(jit, torch):
    a, b, acc = operands(300, 2 * 1000)
    q, scale = jit.gemm(a, b, epilogue=programs.TO_FP8, out_dtype=torch.float8_e4m3fn)
    y = torch.nn.functional.silu(acc[:, :1000]) * acc[:, 1000:]
    assert_near(scale, torch.nn.functional.pad(y, (0, 24)).view(300, 8, 128).abs().amax(2) / 448, 16)
    assert_near(q.double() * scale.repeat_interleave(128, 1)[:, :1000], y, 4)


def test_a_loss_needs_no_logits_and_picks_one_column_beyond_fp32s_integers(jit, torch):
    a, b, acc = operands(3, 2**24 + 8, 8)
    target = torch.tensor([2**24 + 1, -100, 5], device="cuda")
    lse, picked = jit.gemm(a, b, epilogue=programs.LOSS, target=target)
    assert_near(lse, acc.logsumexp(1), 16)
    assert_near(picked, acc[[0, 1, 2], target] * (target >= 0), 16)


@pytest.mark.parametrize(("groups", "layout"), [(1, "nhwc"), (2, "nchw"), (64, "nhwc")])
def test_batch_norm_statistics_run_over_every_pixel(jit, torch, groups, layout):
    x, w = randn(48, 64, 47, 50), randn(64, 64 // groups, 1, 1)
    acc = torch.nn.functional.conv2d(x.double(), w.double(), groups=groups)
    arrays = (y.permute(0, 2, 3, 1).contiguous() if layout == "nhwc" else y for y in (x, w))
    out, total, squares = jit.conv2d(*arrays, groups=groups, layout=layout, epilogue=programs.BATCH_NORM)
    assert_near(out.permute(0, 3, 1, 2) if layout == "nhwc" else out, acc)
    assert_near(total, acc.sum((0, 2, 3)), 12), assert_near(squares, acc.square().sum((0, 2, 3)), 16)


EDGES = (
    "x = acc + c[m, n]; top[m] = max(x); total[m] = sum(x + 1); lse[m] = logsumexp(x); low[n] = min(x);"
    " all[()] = logsumexp(x)"
)


def test_reductions_ignore_what_is_beyond_the_matrix_and_follow_torch_on_infinities(jit, torch):
    a, b, c = randn(4, 8).fill_(-0.625), randn(8, 100, order="col").fill_(1), randn(4, 100).zero_()
    c[1], c[2, 70], c[3, 5:7] = -math.inf, math.nan, math.inf
    for rows in (slice(1), slice(4)):
        x, result = c[rows].float() - 5, jit.gemm(a[rows], b, epilogue=EDGES, c=c[rows])
        expected = x.amax(1), (x + 1).sum(1), x.logsumexp(1), x.amin(0), x.logsumexp((0, 1))
        torch.testing.assert_close(tuple(result), expected, equal_nan=True)
    assert [x[0].item() for x in result[:3]] == [-5, -400, pytest.approx(math.log(100) - 5)]


def test_a_reduction_of_nothing_is_its_identity(jit):
    source = "total[m] = sum(acc); lse[m] = logsumexp(acc); down[n] = sum(acc); all[()] = sum(acc)"
    assert [x.tolist() for x in jit.gemm(randn(2, 8), randn(8, 0), epilogue=source)] == [[0, 0], [-math.inf] * 2, [], 0]
    assert [x.tolist() for x in jit.gemm(randn(0, 8), randn(8, 2), epilogue=source)] == [[], [], [0, 0], 0]


@pytest.mark.parametrize("options", [{}, {"schedule": "stream_k"}, {"splits": 7}, {"splits": 40, "sms": 7}])
def test_reductions_give_the_same_bits_on_every_run(jit, options):
    (a, b, acc), c = operands(200, 1500, 4096), randn(200, 1500)
    first, *others = (jit.gemm(a, b, epilogue=EDGES, c=c, **options) for _ in range(30))
    assert all(x.equal(y) for other in others for x, y in zip(first, other, strict=True))
    x = acc + c
    for got, exact in zip(
        first, (x.amax(1), (x + 1).sum(1), x.logsumexp(1), x.amin(0), x.logsumexp((0, 1))), strict=True
    ):
        assert_near(got, exact, 13)


def test_rows_that_the_device_sorts_reduce_to_the_same_bits(jit, torch):
    x, w, experts = randn(3000, 64), randn(5, 64, 72), torch.randint(-1, 5, (3000, 2), device="cuda")
    source = "down[n] = sum(acc); all[()] = sum(acc * acc); across[m] = sum(acc * (m % 2))"
    first, *others = (jit.moe_gemm(x, w, experts, epilogue=source) for _ in range(20))
    assert all(x.equal(y) for other in others for x, y in zip(first, other, strict=True))
    acc = torch.einsum("tk,tpkn->tpn", x.double(), w.double()[experts]) * (experts >= 0)[..., None]
    assert_near(first.down, acc.sum((0, 1)), 14), assert_near(first.all, acc.square().sum(), 16)
    assert_near(first.across, acc.sum(2) * torch.arange(2, device="cuda"), 14)


def test_an_index_out_of_range_reads_nan_or_an_integers_zero(jit, torch, ints):
    a, b = randn(3, 8).zero_(), randn(8, 6, order="col")
    table, source = torch.arange(10.0, device="cuda").view(2, 5), "whole[m, n] = acc + k[n - 2]; table[pos[m], n]"
    out, whole = jit.gemm(a, b, epilogue=source, table=table, pos=ints([1, -1, 2]), k=ints([7, 8, 9], torch.int64))
    assert out.nan_to_num(-1).tolist() == [[5, 6, 7, 8, 9, -1], [-1] * 6, [-1] * 6]
    assert whole[0].tolist() == [0, 0, 7, 8, 9, 0]


@pytest.mark.parametrize(
    "names", [("rsqrt", "exp2", "erf", "normal_cdf"), ("sin", "cos", "softplus", "round", "floor")]
)
def test_the_new_functions_have_fp32_accuracy(jit, torch, names):
    x = (
        torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([0.5, 1.5, 2.5, 60000, math.nan])])
        .cuda()
        .half()[:, None]
    )
    elsewhere = {"softplus": torch.nn.functional.softplus, "normal_cdf": torch.special.ndtr}
    source = "; ".join(f"{name}[m, n] = {name}(acc)" for name in names)
    for name, got in zip(names, jit.gemm(x, x.new_ones(1, 1), epilogue=source, out_dtype="fp32"), strict=True):
        function = elsewhere.get(name) or getattr(torch, name)
        torch.testing.assert_close(got, function(x.double()).float(), rtol=3e-6, atol=5e-7, equal_nan=True, msg=name)


def test_rounding_gives_what_an_output_of_that_type_holds(jit, torch):
    x = torch.cat([torch.randn(999) * 10.0 ** torch.randint(-9, 7, (999,)), torch.tensor([math.nan])]).cuda()
    source = "half[m, n] = round_fp16(acc + x[m]); brain[m, n] = round_bf16(acc + x[m])"
    got = jit.gemm(randn(1000, 8).zero_(), randn(8, 1), epilogue=source, x=x, out_dtype="fp32")
    for rounded, dtype in zip(got, (torch.float16, torch.bfloat16), strict=True):
        torch.testing.assert_close(rounded[:, 0], x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_layer_of_experts_takes_an_interleaved_gate(jit, torch):
    x, w_in, w_out, bias = randn(50, 64), randn(4, 64, 96, scale=0.1), randn(4, 48, 64, scale=0.1), randn(4, 96)
    experts, weights = torch.randint(4, (50,), device="cuda"), randn(50)
    activation = "g = acc[2 * n] + bias[e, 2 * n]; silu(g) * (acc[2 * n + 1] + bias[e, 2 * n + 1])"
    out = jit.moe(x, w_in, w_out, experts, weights, activation=activation, bias=bias)
    h = torch.einsum("tk,tkn->tn", x.double(), w_in.double()[experts]) + bias[experts]
    hidden = torch.nn.functional.silu(h[:, ::2]) * h[:, 1::2]
    assert_near(out, torch.einsum("tk,tkn->tn", hidden, w_out.double()[experts]) * weights[:, None], 5)


def test_a_compiled_function_gets_named_outputs_and_updates_its_cache(jit, torch):
    kernels, source = runtime.torch.wrap(jit), "ss[m] = sum(acc * acc); cache[slot[m], n] = acc; acc"

    def step(a, b, slot, cache):
        result = kernels.gemm(a, b, epilogue=source, slot=slot, out={"cache": cache}, out_dtype={"ss": torch.float16})
        return result.out * 2, result.ss

    (a, b, acc), slot, cache = operands(9, 64), torch.arange(9, device="cuda").flip(0), randn(10, 64).zero_()
    doubled, ss = torch.compile(step, fullgraph=True)(a, b, slot, cache)
    assert ss.dtype == torch.float16
    assert_near(doubled, 2 * acc), assert_near(ss, acc.square().sum(1)), assert_near(cache[:9], acc.flip(0))
