"""fp32, tf32, fp8 and int8, through the JIT."""

import math

import pytest

from runtime.core.archs import HOPPER, capability_of

from ..support.gpu import assert_matches, randn

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fp8_where_there_is_any(request, arch):
    if capability_of(arch) < (8, 9) and any(word in request.node.name for word in ("fp8", "e4m3", "e5m2")):
        pytest.skip("needs fp8")


def integers(torch, *shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")


@pytest.mark.parametrize("k", [64, 1000, 16384])
@pytest.mark.parametrize("order", ["row", "col"])
def test_fp32_errs_at_most_four_times_as_much_as_sgemm(jit, torch, k, order):
    a, b = randn(200, k, dtype="fp32"), randn(k, 264, dtype="fp32", order=order)
    exact = a.double() @ b.double()
    ours, theirs = ((x - exact).abs() for x in (jit.gemm(a, b), a @ b))
    assert ours.max() <= 4 * theirs.max()
    assert ours.mean() <= 4 * theirs.mean()


def test_fp32_passes_infinities_and_nan_as_sgemm_does(jit, torch):
    values = torch.tensor([math.inf, -math.inf, math.nan, 0, 1, -1, 1.0001, -0.9999, 1e-20, 3e38], device="cuda")
    a, b = randn(10, 40, dtype="fp32").fill_(0), randn(40, 10, dtype="fp32").fill_(0)
    a[:, 3] = b[3] = values
    expected = values[:, None] * values
    safe = expected.abs() != values[-1] * values[6]  # too near the greatest float to be sure of
    torch.testing.assert_close(jit.gemm(a, b)[safe], expected[safe], rtol=1e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("orders", [("row", "col"), ("row", "row"), ("col", "col")], ids="-".join)
@pytest.mark.parametrize(("dtype", "precision"), [("fp32", None), ("fp32", "tf32"), ("e4m3", None), ("e5m2", "fast")])
def test_every_layout_and_odd_sizes(jit, torch, orders, dtype, precision):
    a, b = randn(131, 257, dtype=dtype, order=orders[0]), randn(257, 99, dtype=dtype, order=orders[1])
    out = jit.gemm(a, b, precision=precision)
    assert out.dtype == (torch.float32 if dtype == "fp32" else torch.bfloat16)
    assert_matches(out, a, b, precision=precision)


def test_fp8_keeps_small_terms_beside_a_long_sum(jit, arch, torch):
    a, b = (randn(*shape, dtype="fp32").abs().to(torch.float8_e4m3fn) for shape in ((64, 16384), (64, 16384)))
    exact = a.double() @ b.double().T
    one, options = torch.ones((), device="cuda"), {"out_dtype": "fp32", "schedule": "data_parallel"}
    results = jit.gemm(a, b.T, **options), jit.gemm(a, b.T, precision="fast", **options)
    ours, fast, theirs = (
        (x / exact - 1).abs().max() for x in (*results, torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32))
    )
    assert ours <= 1.01 * theirs
    assert ours < fast / 10 or arch != HOPPER  # mma.sync may keep every bit either way


def test_fp8_scales_come_through_the_epilogue_and_the_output_saturates(jit, torch):
    a, b = randn(100, 256, dtype="e4m3"), randn(256, 64, dtype="e5m2", order="col")
    scales = {"sa": randn(100, dtype="fp32", scale=10), "sb": randn(64, dtype="fp32", scale=10)}
    out = jit.gemm(a, b, epilogue="acc * sa[m] * sb[n]", out_dtype=torch.float8_e4m3fn, **scales)
    assert out.float().abs().max() == 448
    assert_matches(out, a, b, "acc * sa[m] * sb[n]", **scales)


@pytest.mark.parametrize("options", [{}, {"splits": 2}, {"splits": 7}], ids=str)
def test_int8_sums_are_exact_beyond_what_fp32_holds(jit, torch, options):
    a, b = integers(torch, 70, 20000).abs(), integers(torch, 72, 20000).abs().T
    out = jit.gemm(a, b, **options)
    assert (out.dtype, out.min() > 2**24) == (torch.int32, True)
    assert (out == a.double() @ b.double()).all()


def test_an_int8_sum_may_leave_int32_on_its_way(jit, torch):
    a = torch.full((16, 280_000), 127, dtype=torch.int8, device="cuda")
    b = torch.cat([-a[:, :140_000], a[:, 140_000:]], 1)
    assert (jit.gemm(a, b.T, schedule="data_parallel") == 0).all()


@pytest.mark.parametrize("precision", [None, "tf32"])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 1), (12, 12)])
def test_fp32_convolution(jit, torch, precision, channels, groups):
    x, w = (
        randn(2, channels, 13, 11, dtype="fp32"),
        randn(24 if groups == 1 else 12, channels // groups, 3, 3, dtype="fp32"),
    )
    exact = torch.nn.functional.conv2d(x.double(), w.double(), padding=1, groups=groups)
    for filters in (w, jit.pack_filter(w)):
        out = jit.conv2d(x, filters, padding=1, groups=groups, layout="nchw", precision=precision)
        assert (out - exact).abs().max() < (2**-9 if precision else 2**-20) * exact.abs().max()
