"""Quantization, and products with quantized weights, through the JIT."""

import math

import numpy
import pytest

import runtime
from runtime import QuantizedWeight
from runtime import epilogue as language
from runtime.dtypes import dtype_name
from runtime.formats import Format
from runtime.ops.grouped_gemm.infer import GROUPED

from ..support import checkpoints, reference
from ..support.gpu import GUARD, assert_matches, poisoned, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "order"), [("bf16", "row"), ("fp16", "col")])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, None])
def test_quantize_follows_its_formula(jit, torch, dtype, order, group_size):
    w = randn(3, 601, 75, dtype=dtype, order=order)
    groups = w.double().split(group_size or 601, dim=1)
    low, high = (torch.stack([pick(group, 1) for group in groups], 1) for pick in (torch.amin, torch.amax))
    for bits in range(2, 17):
        weight, levels = jit.quantize(w, bits=bits, group_size=group_size), 2**bits - 1
        assert torch.equal(weight.offsets.double(), low)
        assert torch.equal(weight.scales, ((high - low) / levels).to(w.dtype))
        scales, offsets = (x.double().repeat_interleave(group_size or 601, 1)[:, :601] for x in (weight.scales, low))
        codes = ((w - offsets) / scales).round().clamp(0, levels)
        assert torch.equal(weight.codes().double(), codes)
        torch.testing.assert_close(weight.dequantize(), (codes * scales + offsets).to(w.dtype), rtol=2**-7, atol=1e-6)


def test_a_constant_group_comes_back_and_a_nan_is_refused(jit, torch):
    w = randn(256, 16)
    w[:128, 0], w[128:, 1] = 0, 0.7
    for bad in (math.nan, math.inf):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            jit.quantize(w.index_fill(0, torch.tensor([200], device="cuda"), bad))
    weight = jit.quantize(w)
    assert weight.scales.isfinite().all()
    for restored in (weight.dequantize(), jit.gemm(torch.eye(256, device="cuda").bfloat16(), weight)):
        assert (restored[:128, 0] == 0).all()
        assert torch.equal(restored[128:, 1], w[128:, 1])


def test_the_ends_of_fp16s_range_stay_finite(jit, torch):
    x, w = randn(1, 100, dtype="fp16", scale=0.01), randn(100, 8, dtype="fp16")
    w[0], w[1, ::2] = 65504, -65504
    steep = QuantizedWeight.from_codes(torch.full_like(w, 129).int(), w[:1] * 0 + 600, zeros=w[:1] * 0 + 128, bits=8)
    for weight in (jit.quantize(w), steep):
        assert weight.dequantize().isfinite().all()
        assert_matches(jit.gemm(x, weight), x, weight.dequantize())


@pytest.mark.parametrize(("depth", "group_size", "total"), [(256, 32, 1152), (512, 256, 768), (256, None, 256)])
def test_each_group_has_its_own_scale(jit, torch, depth, group_size, total):
    scales = (1 + torch.arange(depth // (group_size or depth), device="cuda"))[:, None].expand(-1, 24).bfloat16()
    weight = QuantizedWeight.from_codes(torch.ones(depth, 24, dtype=torch.uint8, device="cuda"), scales)
    assert (jit.gemm(randn(3, depth).fill_(1), weight) == total).all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("bits", "zeros"), [(4, [0, 8, 15]), (8, [0, 128, 255])])
def test_zero_points_are_exact(jit, torch, ints, dtype, bits, zeros):
    codes, zeros, half = (
        ints([*range(2**bits)])[:, None].expand(-1, 3),
        ints([zeros]),
        randn(1, 3, dtype=dtype).fill_(0.5),
    )
    weight = QuantizedWeight.from_codes(codes, half, zeros=zeros, bits=bits)
    assert (jit.gemm(torch.eye(2**bits, device="cuda").to(half.dtype), weight) == (codes - zeros) * 0.5).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("dtype", "powers"), [("bf16", (-110, 118)), ("fp16", (-10, 6))])
def test_a_weight_is_rounded_once_at_any_scale(jit, torch, bits, dtype, powers):
    codes = torch.randint(2**bits, (256, 512), device="cuda")
    size = 2.0 ** torch.randint(*powers, (2, 512), device="cuda").double()
    scales, offsets = ((x * size).to(x.dtype) for x in randn(2, 2, 512, dtype=dtype).uniform_(1, 2))
    weight = QuantizedWeight.from_codes(codes, scales, zeros=codes[:2], offsets=offsets, bits=bits, group_size=128)
    zero, scale, offset = (x.double().repeat_interleave(128, 0) for x in (codes[:2], scales, offsets))
    expected, identity = ((codes - zero) * scale + offset).to(scales.dtype), torch.eye(256).to(scales)
    for rows in (16, 256):  # an unstaged kernel, and one with stages
        assert torch.equal(torch.cat([jit.gemm(x, weight) for x in identity.split(rows)]), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 7392), (3, 5, 7), (70, 1001, 333), (2100, 2200, 520)])
def test_any_size(jit, torch, bits, m, n, k):
    a, weight, (out, buffer) = randn(m, k), jit.quantize(randn(k, n, order="col"), bits=bits), poisoned(m, n)
    jit.gemm(a, weight, out=out)
    assert_matches(out, a, weight.dequantize())
    assert buffer.isnan().sum() == 2 * GUARD
    assert all(torch.equal(jit.gemm(a, weight), out) for _ in range(20))


@pytest.mark.parametrize("options", [{"splits": 2}, {"splits": 7}, {"schedule": "stream_k", "sms": 20}], ids=str)
def test_tiles_are_shared_along_k(jit, options):
    a, weight = randn(9, 4000), jit.quantize(randn(4000, 1400))
    assert jit.plan("gemm", a, weight, **options).scratch_bytes
    assert_matches(jit.gemm(a, weight, **options), a, weight.dequantize())


def test_empty_problems(jit, torch):
    assert jit.gemm(randn(0, 64), jit.quantize(randn(64, 8))).shape == (0, 8)
    assert jit.gemm(randn(3, 64), jit.quantize(randn(64, 0))).shape == (3, 0)
    assert (jit.gemm(randn(3, 0), jit.quantize(randn(0, 200))) == 0).all()


def shuffled(torch, *shape):
    """A random weight in which each matrix has its own activation order."""
    *batch, depth, columns = shape
    groups = torch.rand(*batch, depth, device="cuda").argsort() // 128
    scales, offsets = (randn(*batch, -(-depth // 128), columns, scale=0.01) for _ in range(2))
    return QuantizedWeight.from_codes(
        torch.randint(16, shape, device="cuda"), scales, offsets=offsets, group_size=128, g_idx=groups
    )


@pytest.mark.parametrize(("a", "b"), [((2, 3), ()), ((2, 3), (3,)), ((2, 3), (2, 1)), ((), (2, 3))], ids=str)
def test_batches_broadcast(jit, torch, a, b):
    x = randn(*a, 5, 200, order="col")
    for weight in (jit.quantize(randn(*b, 200, 40)), shuffled(torch, *b, 200, 40)):
        assert_matches(jit.gemm(x, weight), x, weight.dequantize())


@pytest.mark.parametrize("ordered", [False, True])
def test_experts(jit, torch, ordered):
    def make(*shape):
        return shuffled(torch, *shape) if ordered else jit.quantize(randn(*shape, scale=0.1))

    x, w_in, w_out = randn(90, 264), make(7, 264, 2 * 150), make(7, 150, 264)
    experts, weights, formula = torch.randint(7, (90, 2), device="cuda"), randn(90, 2), "silu(gate) * up"

    def assert_routed(out, rows, w, groups, epilogue=None):
        dense, parsed = w.dequantize().double(), language.parse(epilogue, GROUPED)
        expected = reference.grouped(rows.double(), dense.__getitem__, groups, out.shape, parsed, {}, "bf16", None)
        assert (worst := reference.worst(out.double(), expected, dtype_name(out.dtype))).ratio <= 1, worst

    hidden = jit.moe_gemm(x, w_in, experts, epilogue=formula).flatten(0, 1)
    assert_routed(hidden, x.repeat_interleave(2, 0), w_in, experts.flatten(), formula)
    groups, order = experts.flatten().sort()
    results = jit.grouped_gemm(hidden[order], w_out, groups.bincount(minlength=7).cumsum(0))
    assert_routed(results, hidden[order], w_out, groups)
    exact = (results[order.argsort()].view(90, 2, -1).double() * weights[..., None]).sum(1)
    torch.testing.assert_close(jit.moe(x, w_in, w_out, experts, weights).double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("kind", ["awq", "gptq"])
def test_a_checkpoint_multiplies_as_its_weights_do(jit, torch, tmp_path, kind):
    codes, zeros, scales, groups, exact = checkpoints.layer(384, 64, 4, 128, shuffled=kind == "gptq")
    arrays = (checkpoints.awq(codes), checkpoints.awq(zeros), scales)
    arrays = (*checkpoints.gptq(codes, zeros, 4, kind), scales, groups) if kind == "gptq" else arrays
    weight = getattr(QuantizedWeight, f"from_{kind}")(*map(torch.from_numpy, arrays))
    weight.save(tmp_path / "it.safetensors")
    for ready in (weight.to("cuda"), QuantizedWeight.load(tmp_path / "it.safetensors")):
        assert (jit.gemm(torch.eye(384, device="cuda").half(), ready).cpu().numpy() == exact).all()


def test_a_graph_follows_a_weight_that_is_quantized_again(jit, torch):
    x, weight, graph = randn(4, 256), jit.quantize(randn(256, 64)), torch.cuda.CUDAGraph()
    jit.gemm(x, weight)
    with torch.cuda.graph(graph):
        out = jit.gemm(x, weight)
    w = randn(256, 64)
    torch.cuda.synchronize()
    assert jit.quantize(w, out=weight, stream=torch.cuda.Stream()) is weight
    graph.replay()
    assert_matches(out, x, jit.quantize(w).dequantize())


@pytest.mark.parametrize(("library", "module"), [("cupy", "cupy"), ("jax", "jax.numpy")])
def test_other_libraries(jit, monkeypatch, tmp_path, library, module):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    xp, w = pytest.importorskip(module), numpy.random.default_rng(0).standard_normal((200, 24)).astype("float16")
    runtime.save_weights(tmp_path / "it", {"w": jit.quantize(xp.asarray(w), bits=8)})
    weight = runtime.load_weights(tmp_path / "it", library=library)["w"]
    restored = jit.gemm(xp.eye(200, dtype="float16"), weight)
    assert (restored == weight.dequantize()).all()
    assert abs(restored - xp.asarray(w)).max() < 0.02


@pytest.mark.parametrize(("m", "k", "block"), [(1, 4096, (1, -1)), (300, 1000, (1, -1)), (70, 256, (-1, -1))])
def test_fp8_activations_by_int4_weights(jit, torch, m, k, block):
    a, weight = jit.to_scaled(randn(2, m, k), block=block), jit.quantize(randn(k, 264, dtype="fp16"))
    out, buffer = poisoned(2, m, 264)
    jit.gemm(a, weight, out=out)
    form = Format.of("e4m3", "int4", block=128)
    expected = reference.gemm(a.dequantize().double(), weight.dequantize(), language.parse(None), {}, "bf16", form)
    assert reference.worst(out.double(), expected, "bf16").ratio <= 1
    assert (out - expected.value).norm() < 0.005 * expected.value.norm()
    assert buffer[:GUARD].isnan().all()
    with pytest.raises(TypeError, match=r"Use block=\(1, -1\)"):
        jit.gemm(jit.to_scaled(randn(m, k)), weight)


@pytest.mark.parametrize(("group", "k"), [(128, 128), (128, 640), (128, 2944), (64, 448), (32, 352), (256, 1536)])
def test_zeros_and_offsets_meet_the_sums_of_their_own_groups(jit, torch, group, k):
    """Activations far from zero make the two terms of each group nearly cancel."""
    groups, n = -(-k // group), 2056
    scales, offsets = ((torch.rand(groups, n, device="cuda") + 0.5).half() * sign for sign in (1, -1))
    codes, zeros = torch.randint(16, (k, n), device="cuda"), torch.randint(5, 9, (groups, n), device="cuda")
    weight = QuantizedWeight.from_codes(codes, scales, zeros=zeros, offsets=offsets, group_size=group)
    a = (randn(1100, k) + 3).to(torch.float8_e4m3fn)
    scales, offsets, zeros = (x.double().repeat_interleave(group, 0)[:k] for x in (scales, offsets, zeros))
    form = Format.of("e4m3", "int4", block=min(group, 128))
    expected = reference.gemm(a.double(), (codes - zeros) * scales + offsets, language.parse(None), {}, "bf16", form)
    out, _ = poisoned(1100, n)
    jit.gemm(a, weight, out=out)
    assert reference.worst(out.double(), expected, "bf16").ratio <= 1
    assert (out - expected.value).norm() < 0.01 * expected.value.norm()


def test_every_code_meets_its_own_fp8_column_exactly(jit, torch):
    codes = torch.randint(16, (256, 64), device="cuda")
    weight = QuantizedWeight.from_codes(codes, torch.ones(2, 64, device="cuda").half(), zeros=codes[:2])
    identity = torch.eye(256, device="cuda").to(torch.float8_e4m3fn)
    assert torch.equal(jit.gemm(identity, weight).half(), weight.dequantize())
