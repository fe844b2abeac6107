"""Attention's gradients through `wrap`, against torch's autograd through the formula."""

import itertools
import math

import pytest

import codegen
import runtime
from codegen.config import loader
from codegen.errors import ConfigError
from codegen.render import render
from runtime.compile import cache

from ..support.helpers import library_of

torch = pytest.importorskip("torch")

import runtime.torch  # noqa: E402

from ..support import stand_in  # noqa: E402
from ..support.torch_programs import leaf  # noqa: E402
from .compare import assert_close, assert_opcheck_passes, gradients  # noqa: E402

B, H, KV, QUERIES, KEYS = 2, 4, 2, 150, 170
BIASED = "cap * tanh(s / cap) * t[()] + slope[h] * (j - i) / 64 + bias[i, j] + by_key[b, j]"
CASES = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (40, 9), "scale": 0.2},
    "lengths": {"kv_lengths": [KEYS - 31, 70]},
    "sinks": {"sinks": (H,), "causal": True},
    "mask": {"mask": (B, 1, QUERIES, KEYS)},
    "score": {"score": BIASED, "cap": 3.0, "t": (1,), "slope": (H,), "bias": (QUERIES, KEYS), "by_key": (B, KEYS)},
}


def inputs_for(case="plain", dtype=torch.bfloat16, d=32, d_v=32):
    sizes = {"q": (B, H, QUERIES, d), "k": (B, KV, KEYS, d), "v": (B, KV, KEYS, d_v)}
    found = {name: leaf(*shape, dtype=dtype) for name, shape in sizes.items()}
    for name, x in CASES[case].items():
        if name in ("mask", "kv_lengths"):
            found[name] = torch.rand(x) < 0.7 if name == "mask" else torch.tensor(x)
        else:
            found[name] = leaf(*x, dtype=dtype) if type(x) is tuple and name != "window" else x
    return found


def formula(q, k, v, *, scale=None, causal=False, window=(math.inf, math.inf), kept=1, **x):
    k, v = (y.repeat_interleave(q.shape[1] // k.shape[1], 1) for y in (k, v))
    s, i, j = q @ k.mT * (scale or q.shape[3] ** -0.5), torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    if "score" in x:
        s = x["cap"] * torch.tanh(s / x["cap"]) * x["t"] + x["slope"][:, None, None] * (j - i) / 64
        s = s + x["bias"] + x["by_key"][:, None, None]
    keys = x["kv_lengths"][:, None, None, None] if "kv_lengths" in x else k.shape[2]
    after = j - i - (keys - q.shape[2])
    s = s.where(
        (j < keys) & (after >= -window[0]) & (after <= (0 if causal else window[1])) & x.get("mask", True), -math.inf
    )
    s = torch.cat([s, x["sinks"][:, None, None].expand(*s.shape[:3], 1)], -1) if "sinks" in x else s
    return (s.softmax(-1)[..., : k.shape[2]] * kept) @ v, s.logsumexp(-1)


def ours(attention, **options):
    return lambda q, k, v, **others: attention(q, k, v, return_lse=True, **options, **others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_a_gradient_is_within_twice_torchs_own_error(kernels, case, dtype):
    inputs = inputs_for(case, dtype)
    got, theirs = gradients(ours(kernels.attention), inputs), gradients(formula, inputs)
    assert_close(got, expected := gradients(formula, inputs, torch.float64))
    for name in "qkv":
        assert (got[name] - expected[name]).norm() <= 2 * (theirs[name] - expected[name]).norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "options"), [(128, {}), (64, {"causal": True}), (128, {"window": (700, 300)})])
def test_a_chain_passes_over_the_tiles_that_a_mask_hides_and_repeats_its_bits(d, options):
    kernels = runtime.torch.wrap(codegen.jit())
    with torch.device("cuda"):
        shapes = {"q": (2, 16, 2100, d), "k": (2, 8, 2250, d), "v": (2, 8, 2250, d)}
        odds = torch.tensor([0, 0, 0.5, 1])[torch.randint(4, (2, 16, 14, 15))]
        mask = torch.rand(2, 16, 2100, 2250) < odds.repeat_interleave(150, 2).repeat_interleave(150, 3)
        inputs = {name: leaf(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()} | options
        inputs |= {"mask": mask, "sinks": leaf(16, dtype=torch.bfloat16)}  # so that a row which sees nothing has a sum
        got, again = (gradients(ours(kernels.attention), inputs) for _ in range(2))
        assert_close(got, gradients(formula, inputs, torch.float64))
    assert all(torch.equal(got[name], again[name]) for name in "qkv")
    assert any("masked" in x.name and x.spec.get("chained") for x in kernels.library._store._binaries)


@pytest.mark.parametrize("used", [(1,), (0, 1)])
def test_the_log_sum_exp_has_a_gradient_too(kernels, used):
    inputs = inputs_for("sinks", d=72, d_v=40)
    assert_close(gradients(ours(kernels.attention), inputs, used=used), gradients(formula, inputs, torch.float64, used))


@pytest.mark.parametrize("wanted", ["q", "k", "v", "kv"])
def test_any_of_the_three_may_be_frozen_and_their_rows_may_be_interleaved(kernels, wanted):
    def turned(q, k, v):
        return [
            kernels.attention(*(x.transpose(1, 2).contiguous() for x in (q, k, v)), layout="bshd", out_layout="bhsd")
        ]

    inputs = {name: x.detach().requires_grad_(name in wanted) for name, x in inputs_for(d=256, d_v=256).items()}
    assert_close(gradients(turned, inputs), gradients(formula, inputs, torch.float64))


@pytest.mark.parametrize("seed", [7, None])
def test_dropout_hides_the_same_weights_in_both_passes(kernels, seed):
    def dropping(q, k, v):
        torch.manual_seed(3)
        return [kernels.attention(q, k, v, dropout=0.25, seed=seed)]

    inputs = inputs_for()
    with torch.no_grad():
        identity = torch.eye(KEYS, 176, dtype=torch.bfloat16).expand(B, KV, -1, -1)
        kept = dropping(torch.zeros_like(inputs["q"]), inputs["k"], identity)[0][..., :KEYS] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.005)
    for axis in range(4):
        assert (kept == kept.roll(1, axis)).float().mean().item() == pytest.approx(0.625, abs=0.01)
    assert_close(gradients(dropping, inputs), gradients(formula, inputs | {"kept": kept / 0.75}, torch.float64))


def test_without_a_seed_each_call_drops_others_and_a_checkpoint_drops_the_same(kernels):
    def dropping(q, k, v):
        return [kernels.attention(q, k, v, dropout=0.5)]

    def checkpointed(q, k, v):
        return torch.utils.checkpoint.checkpoint(dropping, q, k, v, use_reentrant=False)

    inputs = inputs_for()
    assert not torch.equal(*(dropping(**inputs)[0] for _ in range(2)))
    first, second = (torch.manual_seed(0) and gradients(call, inputs) for call in (dropping, checkpointed))
    assert all(torch.equal(first[name], second[name]) for name in "qkv")


@pytest.mark.parametrize(("case", "options"), [("score", {}), ("window", {"dropout": 0.25, "seed": 5})])
def test_compiled_with_dynamic_shapes_it_is_one_graph(kernels, case, options):
    inputs = inputs_for(case) | options
    compiled = torch.compile(ours(kernels.attention), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(gradients(compiled, inputs), gradients(ours(kernels.attention), inputs))


def test_the_custom_ops_pass_opcheck(kernels):
    inputs = inputs_for("sinks")
    assert_opcheck_passes(lambda: ours(kernels.attention)(**inputs))


def test_what_has_no_backward_pass_is_refused_in_the_forward_one(kernels):
    q, k, v = inputs_for().values()
    with pytest.raises(runtime.ArgumentError, match="a paged cache has no backward pass"):
        kernels.attention(q, k, v, page_table=torch.zeros(B, 1, dtype=torch.int32))
    with pytest.raises(TypeError, match="only in fp16 and bf16"):
        kernels.attention(q, *(x.detach().to(torch.float8_e4m3fn) for x in (k, v)))
    with pytest.raises(runtime.ArgumentError, match="takes up to 256"):
        kernels.attention(*inputs_for(d=512, d_v=512).values())
    with pytest.raises(runtime.ArgumentError, match="no second derivatives"):
        torch.autograd.grad(kernels.attention(q, k, v).sum(), q, create_graph=True)
    out = kernels.attention(q, k, v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


CONFIG = """
functions:
  squash: {cuda: tanhf(x), reference: tanh(x), derivative: 1 - tanh(x) ** 2}
kernels:
  - name: biased
    op: attention
    dtype: bf16
    head_dim: 32
    causal: true
    score: cap * squash(s / cap) * t[()] + slope[h] * (j - i) / 64 + bias[i, j] + by_key[b, j]
    backward: true
"""


@pytest.mark.parametrize(("wanted", "kernel"), [("qkv", "backward"), (["bias", "k"], "backward_operands")])
def test_a_bundle_with_backward_has_the_kernels_that_training_takes(device, tmp_path, wanted, kernel):
    (tmp_path / "tiles.yaml").write_text(CONFIG)
    library = library_of(tmp_path / "bundle", *loader.load(tmp_path / "tiles.yaml").designs, repack="error")
    biased = runtime.torch.wrap(stand_in.library(library, plans=True) if device == "cpu" else library)["biased"]
    inputs = inputs_for("score")
    inputs |= {name: x.detach() for name, x in inputs.items() if torch.is_tensor(x) and name not in [*wanted]}
    got = gradients(ours(biased), inputs | {"score": None})
    assert_close(got, gradients(formula, inputs | {"causal": True}, torch.float64))
    if device == "cpu":
        assert [x.name for x in library.launched][-1] == f"biased_{kernel}"


@pytest.mark.slow
def test_the_backward_kernel_calls_the_users_function(tmp_path):
    (tmp_path / "tiles.yaml").write_text(CONFIG)
    program = render(loader.load(tmp_path / "tiles.yaml").designs[-1])
    assert b"tanhf" in program.source
    assert not cache.compile_cached(program).serialized


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", derivative: 1 - tanh(x) ** 2", "", "squash"),
        ("head_dim: 32", "head_dim: 32\n    kv_dtype: e4m3", "in fp16 and bf16"),
        ("head_dim: 32", "head_dim: 512", "up to 256"),
    ],
)
def test_a_config_that_has_no_backward_pass_is_told_why(tmp_path, old, new, message):
    (tmp_path / "tiles.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(ConfigError, match=message):
        loader.load(tmp_path / "tiles.yaml")


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_a_packed_batch_has_each_sequences_gradients_and_zeros_beyond_them(arch, portable_arch):
    def packed(q, k, v, sinks):
        starts = {"cu_seqlens_q": torch.tensor(of_q), "cu_seqlens_k": torch.tensor(of_k)}
        return [kernels.attention(q, k, v, causal=True, sinks=sinks, **starts)[: of_q[-1]]]

    def one_by_one(q, k, v, sinks):
        parts = []
        for rows, keys in zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in (of_q, of_k)), strict=True):
            arrays = (x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys]))
            parts.append(formula(*arrays, causal=True, sinks=sinks)[0][0].transpose(0, 1))
        return [torch.cat(parts)]

    kernels = runtime.torch.wrap(codegen.jit(arch=arch and portable_arch))
    of_q, of_k = [0, 1, 1, 200, 328, 400], [0, 70, 75, 300, 428, 428]
    with torch.device("cuda"):
        shapes = {"q": (420, H, 64), "k": (500, KV, 64), "v": (500, KV, 64), "sinks": (H,)}
        inputs = {name: leaf(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        assert_close(got := gradients(packed, inputs), gradients(one_by_one, inputs, torch.float64))
        assert not any(got[name][end:].any() for name, end in zip("qkv", (400, 428, 428), strict=True))
        assert all(torch.equal(x, got[name]) for name, x in gradients(packed, inputs).items())
