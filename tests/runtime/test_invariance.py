"""An invariant library gives a row the same bits in any batch, and a query the same in prefill and decoding."""

import pickle

import pytest

import codegen
import runtime
from codegen.rehearsal import typical_device
from runtime.ops.gemm import OPERATION
from runtime.ops.gemm.infer import Options
from runtime.planning.plan import call_of, make_report
from runtime.planning.planner import Planner
from runtime.planning.views import Layout
from runtime.product.spec import row_run_of

from ..support.helpers import design, library_of

NORM = "h = acc + 1; ss[m] = sum(h * h); lse[m] = logsumexp(h); peak[m, n // 32] = max(h); gelu(h)"
ROWS = (1, 7, 32, 100, 700)


def planned(library, m, epilogue=None, schedule=None):
    layouts = [Layout((m, 8192), (8192, 1), "bf16", 0, 0), Layout((8192, 1024), (1, 8192), "bf16", 0, 0)]
    options = Options(epilogue, None, None, schedule, None, None, None, None)
    planner = Planner(library._store, typical_device("sm_90a"), 132, may_load=False)
    report = make_report(OPERATION, call_of(OPERATION, options, "ab", layouts, 2, None, ()), planner)
    return report.schedule, planner.launches[0].kernel


def test_the_tile_follows_the_batch_but_k_is_never_cut():
    library = pickle.loads(pickle.dumps(codegen.jit(invariant=True)))
    schedules, kernels = zip(*(planned(library, m, NORM) for m in (1, 300, 8192)), strict=True)
    assert len({*kernels}) > 1
    assert ({*schedules}, {*map(row_run_of, kernels)}) == ({"data_parallel"}, {32})
    assert not any("cluster_k" in x.spec or not x.spec["stages"] for x in kernels)
    with pytest.raises(runtime.ArgumentError, match="never cuts K"):
        planned(library, 1, schedule="stream_k")


def test_a_bundle_keeps_to_kernels_that_agree(tmp_path):
    tiles = {"narrow": "64x32x128", "wide": "128x256x64"}
    for invariant, count in ((False, 1), (True, 2)):
        designs = (design(name, tile=x, epilogue="ss[m] = sum(acc)", invariant=invariant) for name, x in tiles.items())
        library_of(folder := tmp_path / str(count), *designs)
        library = runtime.load(folder, invariant=True)
        assert len({planned(library, m, "ss[m] = sum(acc)")[1] for m in (1, 8192)}) == count
    library_of(tmp_path / "cut", design("cut", tile="64x32x128", cluster_k=2))
    with pytest.raises(runtime.ArgumentError, match="has a cluster_k"):
        planned(runtime.load(tmp_path / "cut", invariant=True), 1)


def assert_rows_agree(torch, call, count, exact):
    """`call` takes a slice of the rows."""
    whole = call(slice(count))
    whole = whole if isinstance(whole, tuple) else (whole,)
    assert (whole[0].double() - exact).norm() < 0.06 * exact.norm()
    for rows in (slice(start, start + size) for size in ROWS for start in (0, count - size - 3)):
        part = call(rows)
        for x, y in zip(part if isinstance(part, tuple) else (part,), whole, strict=True):
            assert torch.equal(x, y[rows]), rows


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "norm", "adapter", "int4", "fp32", "blocks", "w4a8"])
def test_a_products_rows_do_not_depend_on_the_batch(torch, arch, kind):
    kernels, dtype = codegen.jit(arch=arch, invariant=True), torch.float32 if kind == "fp32" else torch.bfloat16
    x, w = torch.randn(3000, 4096, device="cuda").to(dtype), (torch.randn(2000, 4096, device="cuda") / 64).to(dtype).T
    b = kernels.quantize(w, bits=4) if kind in ("int4", "w4a8") else w
    exact = x.double() @ (w if b is w else b.dequantize()).double()

    def call(rows):
        if kind == "adapter":
            return kernels.gemm((x[rows], x[rows, :40]), (w, w[:40]))
        if kind in ("blocks", "w4a8"):
            weight = kernels.to_scaled(w.T, block=(128, 128)).T if b is w else b
            return kernels.gemm(kernels.to_scaled(x[rows], block=(1, 128 if b is w else -1)), weight)
        return kernels.gemm(x[rows], b, epilogue=NORM if kind == "norm" else None)

    exact = exact + x[:, :40].double() @ w[:40].double() * (kind == "adapter")
    assert_rows_agree(torch, call, len(x), torch.nn.functional.gelu(exact + 1) if kind == "norm" else exact)
    if kind == "norm":
        torch.testing.assert_close(call(slice(None)).ss.double(), (exact + 1).square().sum(1), rtol=1e-4, atol=0)


@pytest.mark.gpu
def test_a_tokens_experts_do_not_depend_on_the_batch(torch, arch):
    kernels, experts = codegen.jit(arch=arch, invariant=True), torch.randint(4, (2000, 2), device="cuda")
    x, w_in, w_out, weights = (
        torch.randn(shape, device="cuda").bfloat16()
        for shape in ((2000, 4096), (4, 4096, 256), (4, 256, 512), (2000, 2))
    )
    results = ((x.double() @ w_in.double()).relu() @ w_out.double())[experts, torch.arange(2000)[:, None]]

    def call(rows):
        return kernels.moe(x[rows], w_in, w_out, experts[rows], weights[rows], activation="relu(acc)")

    assert_rows_agree(torch, call, len(x), (results * weights[..., None]).sum(1))


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "window"), [(128, None), (64, 300)])
def test_a_query_has_the_same_bits_in_prefill_in_chunks_and_in_paged_decoding(torch, arch, head_dim, window):
    kernels, options = codegen.jit(arch=arch, invariant=True), {"layout": "bshd", "causal": True, "window": window}
    q, k, v = (torch.randn(3, 2048, heads, head_dim, device="cuda").bfloat16() for heads in (8, 2, 2))
    whole = kernels.attention(q, k, v, **options)
    torch.testing.assert_close(whole, codegen.jit(arch=arch).attention(q, k, v, **options), rtol=0.02, atol=0.02)
    for start, end in ((0, 1), (2047, 2048), (1000, 1001), (1100, 1500)):
        part = kernels.attention(q[1:2, start:end], k[1:2, :end], v[1:2, :end], **options)
        assert torch.equal(part, whole[1:2, start:end])

    lengths, table = torch.tensor([2048, 5, 1234], device="cuda"), torch.arange(3 * 128, device="cuda").view(3, 128)
    pages, last = (x.view(-1, 16, 2, head_dim) for x in (k, v)), (torch.arange(3), lengths - 1)
    decoded = kernels.attention(q[last][:, None], *pages, page_table=table, kv_lengths=lengths, **options)
    assert torch.equal(decoded[:, 0], whole[last])
