"""Grouped products and mixtures of experts, through the JIT."""

import itertools
import math

import pytest

from runtime import epilogue as language
from runtime.core.archs import HOPPER
from runtime.dtypes import dtype_name
from runtime.formats import Format
from runtime.ops.grouped_gemm.infer import GROUPED

from ..support import reference
from ..support.gpu import GUARD, poisoned, randn
from ..support.helpers import design, library_of

pytestmark = pytest.mark.gpu


def assert_routed(out, x, w, groups, epilogue=None, **operands):
    """Everything is flat: a row of `x`, and a group, for each row of `out`."""
    groups = groups.where((groups >= 0) & (groups < len(w)), -1)
    wide, form = {name: y.double() for name, y in operands.items()}, Format.of(*[dtype_name(x.dtype)] * 2)
    formula, dtype = language.parse(epilogue, GROUPED), dtype_name(out.dtype)
    expected = reference.grouped(x.double(), lambda e: w[e].double(), groups, out.shape, formula, wide, dtype, form)
    assert (worst := reference.worst(out.double(), expected, dtype)).ratio <= 1, worst


def groups_of(ints, ends, rows):
    return (ints([*range(rows)])[:, None] >= ints(ends)).sum(1)


@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 129, 0], [0, 0, 0], [0] * 299 + [70]], ids=len)
def test_each_row_is_scaled_by_its_expert(jit, torch, ints, counts):
    factors = (torch.arange(len(counts), device="cuda") % 100 + 1).bfloat16()
    x, w = randn(sum(counts), 64), factors[:, None, None] * torch.eye(64, device="cuda").bfloat16()
    out = jit.grouped_gemm(x, w, ints([*itertools.accumulate(counts)]))
    assert torch.equal(out, x * factors.repeat_interleave(ints(counts))[:, None])


@pytest.mark.parametrize(
    ("ends", "meant"), [([3, 8], [3, 8]), ([8, 3], [8, 8]), ([3, 99], [3, 16]), ([-5, 2**40], [0, 16])], ids=str
)
def test_rows_after_the_last_end_are_zero_and_bad_ends_stay_in_bounds(jit, torch, ints, ends, meant):
    x, w, (out, buffer) = randn(16, 64), randn(2, 64, 72), poisoned(16, 72)
    x[meant[-1] :] = math.nan
    jit.grouped_gemm(x, w, ints(ends, torch.int64), out=out)
    assert_routed(out, x, w, groups_of(ints, meant, 16))
    assert buffer.isnan().sum() == 2 * GUARD


@pytest.mark.parametrize(("rows", "cluster"), [(128, "2x1"), (128, "1x2"), (256, "8x1"), (192, "7x1")])
def test_clusters_finish_with_uneven_groups(torch, ints, tmp_path, rows, cluster):
    kernels = library_of(tmp_path, design("it", "grouped_gemm", tile=f"{rows}x128x64", cluster=cluster))
    for ends in ([384, 768], [128, 512, 513], [5000, 5000, 40_000]):
        x, w = randn(ends[-1], 384), randn(len(ends), 384, 384, order="col")
        assert_routed(kernels["it"](x, w, ints(ends)), x, w, groups_of(ints, ends, len(x)))


@pytest.mark.parametrize(
    ("b", "keys"),
    [
        ("bf16", {"tile": "128x256x64", "cluster": "2x1"}),
        ("bf16", {"tile": "64x128x64", "cluster": "2x2", "pingpong": True}),
        ("bf16", {"tile": "64x64x64", "cluster": "3x1", "layout": {"b": "row"}}),
        ("int4", {"tile": "32x128x128", "cluster": "4x1"}),
    ],
)
@pytest.mark.parametrize(("experts", "k"), [(2, 4096), (150, 256)])  # whose tiles are cut along K, and are not
def test_a_cluster_takes_tiles_of_several_groups_at_once(torch, tmp_path, b, keys, experts, k):
    designs = (design(op, op, {"a": "bf16", "b": b}, **keys) for op in ("grouped_gemm", "moe_gemm"))
    kernels, counts = library_of(tmp_path, *designs), 1 + 300 * torch.rand(experts + 1, device="cuda") ** 2
    groups = torch.arange(experts + 1, device="cuda").repeat_interleave(counts.long())
    x, w = randn(len(groups), k), randn(experts, k, 648, order=keys.get("layout", {"b": "col"})["b"])
    x[groups == experts] = math.nan
    w = kernels.quantize(w, bits=4) if b == "int4" else w
    shuffled, dense = torch.randperm(len(x), device="cuda"), w.dequantize() if b == "int4" else w
    for call, order, indices in (
        (kernels.grouped_gemm, ..., counts.long()[:-1].cumsum(0)),
        (kernels.moe_gemm, shuffled, groups[shuffled]),
    ):
        out = call(x[order], w, indices, out=poisoned(len(x), 648)[0])
        assert_routed(out, x[order], dense, groups[order])


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize(
    ("tokens", "experts", "picks", "repeats"), [(1, 8, (2,), ()), (300, 1024, (), ()), (90, 5, (3,), (4,))]
)
def test_tokens_reach_their_experts_and_weights_are_not_copied(
    jit, torch, dtype, order, tokens, experts, picks, repeats
):
    x, w = randn(tokens, *repeats, 72, dtype=dtype), randn(experts, 72, 136, dtype=dtype, order=order)
    chosen = torch.randint(-1, experts + 1, (tokens, *picks, 2), device="cuda")[..., 0]
    assert jit.plan("moe_gemm", x, w, chosen).repacks == ()
    out = jit.moe_gemm(x, w, chosen)
    assert out.shape == (tokens, *picks, *repeats, 136)
    rows = x.view(tokens, *[1] * len(picks), *repeats, 72).expand(*out.shape[:-1], 72).reshape(-1, 72)
    assert_routed(out.view(-1, 136), rows, w, chosen.flatten().repeat_interleave(math.prod(repeats)))
    assert all(torch.equal(jit.moe_gemm(x, w, chosen), out) for _ in range(5))


@pytest.mark.parametrize("order", ["row", "col"])
def test_int8_weights_are_exact_either_way_round(jit, arch, torch, order):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda") for shape in ((300, 400), (5, 400, 400)))
    w, chosen = w if order == "row" else w.mT, torch.randint(5, (300,), device="cuda")
    assert jit.plan("moe_gemm", x, w, chosen).repacks == (("w",) if arch != HOPPER and order == "row" else ())
    assert (jit.moe_gemm(x, w, chosen) == (x.double() @ w.double())[chosen, torch.arange(300)]).all()


@pytest.mark.parametrize("rows", [150, 17_200])
def test_a_last_wave_is_cut_along_k_and_gives_the_same_bits_on_every_run(torch, tmp_path, arch, rows):
    kernels = library_of(
        tmp_path, *(design(op, op, arch=arch, tile="128x128x64") for op in ("grouped_gemm", "moe_gemm"))
    )
    x, w, chosen = randn(rows, 4096), randn(2, 4096, 72, order="col"), torch.randint(3, (rows,), device="cuda")
    ends = chosen.bincount()[:2].cumsum(0)
    for call, indices, groups in (
        (kernels.grouped_gemm, ends, chosen.sort().values),
        (kernels.moe_gemm, chosen, chosen),
    ):
        out = call(x, w, indices, out=poisoned(rows, 72)[0])
        assert_routed(out, x, w, groups)
        assert all(torch.equal(call(x, w, indices), out) for _ in range(20))
    assert kernels.plan("grouped_gemm", x, w, ends).scratch_bytes > 128 * 128 * 4


def test_a_hundred_thousand_tokens_need_scratch_for_tokens_alone(jit, torch):
    x, w = randn(100_000, 16), randn(1024, 16, 16)
    chosen = (1024 * torch.rand(len(x), device="cuda") ** 4).int()
    assert jit.plan("moe_gemm", x, w, chosen).scratch_bytes < 5 * len(x)
    assert_routed(jit.moe_gemm(x, w, chosen), x, w, chosen)


def test_every_kind_of_operand_follows_its_row(jit, torch):
    x, w, chosen = randn(50, 37), randn(4, 37, 2 * 35), torch.randint(4, (50, 2), device="cuda")
    formula = "silu(gate * scale[e] + bias[e, n]) * (up + shared[n]) * weight[m] + skip[m, n]"
    operands = {"scale": randn(4), "bias": randn(4, 35), "shared": randn(35)}
    weight, skip = randn(50, 2), randn(50, 1, 35)
    out = jit.moe_gemm(x, w, chosen, epilogue=formula, weight=weight, skip=skip, **operands)
    flat = {"weight": weight.flatten(), "skip": skip.expand(50, 2, 35).flatten(0, 1)}
    assert_routed(out.flatten(0, 1), x.repeat_interleave(2, 0), w, chosen.flatten(), formula, **operands, **flat)


def test_empty_problems(jit, torch, ints):
    assert jit.moe_gemm(randn(0, 8), randn(2, 8, 8), ints([])).shape == (0, 8)
    assert (jit.moe_gemm(randn(2, 0), randn(2, 0, 8), ints([1, 0])) == 0).all()
    assert (jit.grouped_gemm(randn(2, 0), randn(2, 0, 8), ints([1, 2])) == 0).all()
    nobody = ints([[], []])
    assert (jit.moe(randn(2, 8), randn(2, 8, 16), randn(2, 8, 8), nobody, nobody.float()) == 0).all()


def layer(x, w_in, w_out, experts, weights, activation):
    valid = (experts >= 0) & (experts < len(w_in))
    hidden = activation((x.double()[:, None, None] @ w_in.double()[experts * valid]).squeeze(2))
    return ((hidden[:, :, None] @ w_out.double()[experts * valid]).squeeze(2) * (weights * valid)[..., None]).sum(1)


@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"), [("bf16", 128, 2**-6), ("bf16", 50, 2**-6), ("fp32", 128, 2**-19)]
)
@pytest.mark.parametrize("gated", [True, False])
def test_a_layer_matches_float64(jit, torch, dtype, width, tolerance, gated):
    x, w_out = randn(150, width, dtype=dtype), randn(6, 96, width, dtype=dtype, order="col")
    w_in = randn(6, width, 96 * (1 + gated), dtype=dtype, scale=0.1)
    experts, weights = torch.randint(-1, 7, (150, 3), device="cuda"), randn(150, 3, dtype="fp32")
    out = jit.moe(x, w_in, w_out, experts, weights, **({} if gated else {"activation": "relu(acc)"}))
    activation = (lambda h: torch.nn.functional.silu(h[..., :96]) * h[..., 96:]) if gated else torch.relu
    exact = layer(x, w_in, w_out, experts, weights, activation)
    assert (out - exact).abs().max() < tolerance * exact.abs().max()


def test_a_graph_follows_a_new_routing(jit, torch):
    x, w, chosen = randn(500, 64), randn(16, 64, 64), torch.zeros(500, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    jit.moe_gemm(x, w, chosen)
    with torch.cuda.graph(graph):
        out = jit.moe_gemm(x, w, chosen)
    for most in (16, 2, 1):
        chosen.random_(most)
        graph.replay()
        assert_routed(out, x, w, chosen)
