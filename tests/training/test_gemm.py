"""Gradients through `wrap`, against torch's autograd in float64."""

import copy
import random
import re

import pytest

import runtime
from codegen.config import loader
from runtime.compile import cache
from runtime.epilogue import FUNCTIONS, parse

from ..support import programs
from ..support.helpers import design, library_of

torch = pytest.importorskip("torch")

import runtime.torch  # noqa: E402

from ..support import stand_in, torch_programs  # noqa: E402
from ..support.torch_programs import leaf  # noqa: E402
from .compare import assert_opcheck_passes  # noqa: E402

M, N, K = 70, 96, 40
ROPE = "acc * cos_[pos[m], n % 32] + rotate_half(acc, 32) * sin_[pos[m], n % 32]"
PROGRAMS = [
    "acc",
    "gelu(acc + x[n])",
    "relu(acc + x[n]) + c[m, n]",
    "t * acc + d[()] * c[m, n] / exp(r[m])",
    "silu(gate + x[n]) * up",
    "y = min(acc[2 * n] + wide[2 * n], 1); y * sigmoid(y) * (acc[2 * n + 1] + wide[2 * n + 1])",
    "tanh(acc[2 * n + 1])",
    "h = acc + c[m, n]; carried[m, n] = h; ss[m] = sum(h * h); h * x[n]",
    "ss[m, n // 24] = sum(acc * acc); acc * rsqrt(ss[m, n // 24] / 24 + 1e-6) * g[n % 24]",
    "y = silu(gate) * up; scale[m, n // 32] = max(abs(y)); y / max(scale[m, n // 32], 1e-12)",
    "acc * blocks[m, n // 16] + h[(m + 1) // 2] * h[pos[m]]",
    "lo[m] = min(acc); hi[n] = max(acc); all[()] = logsumexp(acc); top[()] = max(acc * x[n])",
    programs.LOSS,
    programs.BATCH_NORM,
    ROPE,
]


def inputs_for(source, dtype=torch.float32, batch=(), m=M):
    """`a`, the weight, and the operands. Only those that can have a gradient want one."""
    program = parse(source)
    shapes = {"x": (N,), "r": (m,), "c": (*batch, m, N), "d": (1,), "g": (24,), "h": (m,), "wide": (2 * N,)}
    shapes["blocks"] = (m, N // 16 + 1)
    operands = {name: leaf(*shape, dtype=dtype) for name, shape in shapes.items()}
    operands |= {name: torch.randn(m, 32).to(dtype) for name in ("tab", "cos_", "sin_")}
    operands |= {"t": 0.75, "pos": torch.randint(m, (m,)), "target": torch.randint(N, (m,))}
    a, w = (leaf(*shape, dtype=dtype, scale=K**-0.25) for shape in ((*batch, m, K), (N * program.sums, K)))
    return a, w, {name: operands[name] for name, _ in program.operands}


def ours(kernels, source):
    def call(a, w, operands):
        result = kernels.gemm(a, w.mT, epilogue=source, operands=operands)
        return {"out": result} if torch.is_tensor(result) else dict(zip(result._fields, result, strict=True))

    return call


def torchs(source):
    return lambda a, w, operands: torch_programs.run(source, a @ w.mT, operands)


def gradients(call, a, w, operands, dtype=None, used=None):
    """Of a loss that weighs the `used` outputs at random, alike at each call."""

    def converted(x):
        floats = dtype and torch.is_tensor(x) and x.is_floating_point()
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if floats else x

    a, w, operands = converted(a), converted(w), {name: converted(x) for name, x in operands.items()}
    outputs, draw = call(a, w, operands), torch.Generator(a.device).manual_seed(1)
    weighed = (
        outputs[x].double() * torch.randn(outputs[x].shape, generator=draw).bfloat16() for x in used or sorted(outputs)
    )
    leaves = {name: x for name, x in {"A": a, "W": w, **operands}.items() if getattr(x, "requires_grad", False)}
    found = torch.autograd.grad(sum(x.sum() for x in weighed), [*leaves.values()], materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        torch.testing.assert_close({name: got[name].double()}, {name: x}, rtol=1e-4, atol=1e-4 * x.abs().max().item())


def assert_agrees(call, source, *inputs, **options):
    assert_close(gradients(call, *inputs, **options), gradients(torchs(source), *inputs, torch.float64, **options))


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "batched"])
@pytest.mark.parametrize("source", PROGRAMS)
def test_a_program_has_the_gradients_that_torch_finds_for_its_text(kernels, source, batch):
    assert_agrees(ours(kernels, source), source, *inputs_for(source, batch=batch))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("source", [x for x in PROGRAMS if "d[()]" not in x])  # one number's error is mostly luck
def test_a_gradient_is_within_twice_torchs_own_error(kernels, source, dtype):
    inputs = inputs_for(source, dtype, m=3000)
    got, own = gradients(ours(kernels, source), *inputs), gradients(torchs(source), *inputs)
    for name, exact in gradients(torchs(source), *inputs, torch.float64).items():
        assert (got[name].dtype, got[name].stride()) == (dtype, own[name].stride()) or name == "blocks"
        assert (got[name] - exact).norm() <= 2 * (own[name] - exact).norm(), name


def random_programs(draw):
    """Those that store at no computed index, and leave room among their outputs for what is kept."""
    while True:
        source = programs.random_program(draw)
        if not re.search(r"\[(slot\[m\], |n, m|m \+ 1|n - 3)", source) and len(parse(source).outputs) < 5:
            yield source


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_have_torchs_gradients(seed):
    torch.manual_seed(seed)
    draw, kernels = random.Random(seed), runtime.torch.wrap(stand_in.library())
    outputs = [*parse(source := next(random_programs(draw))).outputs]
    assert_agrees(
        ours(kernels, source), source, *inputs_for(source), used=draw.sample(outputs, 1 + seed % len(outputs))
    )


@pytest.mark.parametrize("name", [*FUNCTIONS, "/", "**"])
def test_each_function_has_torchs_slope_at_its_kinks_too(kernels, name):
    positive = name in ("log", "sqrt", "rsqrt", "**")
    points = torch.tensor([0.25, 0.5, 1, 3, 6, 7] if positive else [-7, -3, -0.5, 0, 0.5, 3, 6, 7])
    x, y, z = (x.clone().requires_grad_() for x in torch.cartesian_prod(points, points, points).T)
    arguments = ["acc", "y[n]", "z[n]"][: FUNCTIONS.get(name, (2, 2))[1]]
    source = f"{name}({', '.join(arguments)})" if name in FUNCTIONS else f"acc {name} (y[n] + 0.125)"
    inputs = torch.ones(1, 1), x[:, None], dict(zip("yz", (y, z)[: len(arguments) - 1], strict=False))
    assert_agrees(ours(kernels, source), source, *inputs)


def test_the_branch_that_was_not_taken_gives_zero_and_not_nan(kernels):
    w = torch.tensor([[-1.0], [4.0]], requires_grad=True)
    for source in ("where(acc > 0, sqrt(acc), 0)", "y = sqrt(acc); where(acc > 0, y, 0) + where(acc > 9, y, 0)"):
        assert torch.autograd.grad(kernels.gemm(torch.ones(1, 1), w.T, epilogue=source).sum(), w)[0].T.tolist() == [
            [0, 0.25]
        ]


@pytest.mark.parametrize(
    ("a", "b"),
    [((K,), (K, 8)), ((5, K), (K,)), ((K,), (K,)), ((3, 5, K), (3, K, 8)), ((5, K), (3, K, 8)),
     ((2, 1, 5, K), (3, K, 8)), ((3, 5, K), (1, 1, K, 8)), ((K,), (3, K, 8)), ((0, K), (K, 8)), ((5, 0), (0, 8))],
    ids=str,
)  # fmt: skip
def test_vectors_broadcast_batches_and_empty_products_go_as_in_matmul(kernels, a, b):
    a, b = leaf(*a), leaf(*b)
    c, s = leaf(*(a @ b).shape[-1:]), leaf(1, 1)
    got = kernels.gemm(a, b, epilogue="sin(acc * c[m, n]) * s[()]", c=c, s=s).sum()
    expected = (torch.sin(a.double() @ b.double() * c) * s.reshape(())).sum()
    torch.testing.assert_close(*(torch.autograd.grad(x, (a, b, c, s)) for x in (got, expected)), rtol=1e-3, atol=1e-3)


def test_only_the_gradients_that_are_asked_for_are_computed_or_kept_for():
    kernels, (a, w, operands) = stand_in.library(), inputs_for("gelu(acc + x[n])")

    def calls_and_saved(source, *wanting):
        saved, inputs = [], [x.detach().requires_grad_(any(x is y for y in wanting)) for x in (a, w, operands["x"])]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(tuple(x.shape)) or x, lambda x: x):
            y = runtime.torch.wrap(kernels).gemm(inputs[0], inputs[1].T, epilogue=source, x=inputs[2])
        kernels.calls.clear()
        y.backward(torch.ones_like(y))
        return len(kernels.calls), saved

    assert calls_and_saved("acc + x[n]", a) == (1, [(K, N)])
    assert calls_and_saved("acc + x[n]", operands["x"]) == (1, [])
    assert calls_and_saved("gelu(acc + x[n])", w) == (2, [(M, K), (M, N)])


@pytest.mark.parametrize("source", [PROGRAMS[index] for index in (3, 4, 5, 7, 8)])
def test_compiled_with_dynamic_shapes_it_is_one_graph(kernels, source):
    torch._dynamo.reset()
    call = torch.compile(ours(kernels, source), backend="aot_eager", fullgraph=True, dynamic=True)
    for m, t in ((M, 0.75), (33, 1.5)):
        a, w, operands = inputs_for(source, batch=(2,), m=m)
        assert_agrees(call, source, a, w, operands | {name: t for name in operands if name == "t"})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_trains_as_torchs_does(library, device, reentrant):
    original = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.GELU(), torch.nn.Linear(N, 8, bias=False))
    runtime.torch.swap(model := copy.deepcopy(original), library)
    x = leaf(2, M, K)
    for each in (original, model):
        with torch.autocast(device, torch.bfloat16):
            torch.utils.checkpoint.checkpoint(each, x, use_reentrant=reentrant).float().square().sum().backward()
    for got, expected in zip(model.parameters(), original.parameters(), strict=True):
        assert (got.grad - expected.grad).norm() < 0.01 * expected.grad.norm()


def test_a_quantized_weight_passes_a_gradient_to_the_activations(kernels):
    weight = runtime.QuantizedWeight.from_codes(torch.randint(16, (256, N)), torch.rand(2, N).bfloat16() / 64)
    x, bias = leaf(M, 256, dtype=torch.bfloat16), leaf(N)
    got = kernels.gemm(x, weight, epilogue="sin(acc + bias[n])", bias=bias, out_dtype="fp32").sum()
    expected = torch.sin(x.double() @ weight.dequantize().double() + bias).sum()
    for ours, exact in zip(*(torch.autograd.grad(y, (x, bias)) for y in (got, expected)), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("source", ["gelu(acc + x[n])", programs.LOSS])
def test_the_custom_op_passes_opcheck(kernels, source):
    a, w, operands = inputs_for(source)
    b = w.T.detach().requires_grad_()
    assert_opcheck_passes(lambda: kernels.gemm(a, b, epilogue=source, **operands))


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "batched"])
@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        (ROPE, {"cos_": (M, 32), "sin_": (M, 32)}),
        ("sin(acc + h[m - n + 95]) * h[n] + tab[m % 3, n // 8, pos[m] % 2]", {"h": (M + N,), "tab": (3, 12, 2)}),
        ("tanh(acc * c[m // 2, n % 5])", {"c": (..., M, 5)}),
    ],
)
def test_a_table_has_a_gradient_at_any_computed_index(kernels, source, shapes, batch):
    a, w, operands = inputs_for(source, batch=batch)
    operands |= {name: leaf(*(batch + x[1:] if x[0] is ... else x)) for name, x in shapes.items()}
    assert_agrees(ours(kernels, source), source, a, w, operands)


def test_an_index_that_is_out_of_range_passes_no_gradient(kernels):
    (a, w, _), tab = inputs_for("acc"), leaf(M, 3)
    kernels.gemm(a, w.T, epilogue="acc + tab[m + 1, n - 2]", tab=tab).backward(torch.ones(M, N))
    assert tab.grad.tolist() == [[0] * 3] + [[1] * 3] * (M - 1)


def test_what_autograd_cannot_follow_is_refused_by_name(kernels):
    a, w, _ = inputs_for("acc")
    with pytest.raises(runtime.ArgumentError, match="gemm has no second derivatives"):
        torch.autograd.grad(kernels.gemm(a, w.T).sum(), a, create_graph=True)
    with pytest.raises(runtime.ArgumentError, match="a needs a gradient, and autograd cannot follow out="):
        kernels.gemm(a, w.T, out=torch.empty(M, N))
    with pytest.raises(runtime.ArgumentError, match="x needs a gradient, and to_scaled has no autograd"):
        kernels.to_scaled(a)
    with pytest.raises(runtime.ArgumentError, match=r"a\.scales needs a gradient"):
        kernels.gemm(
            runtime.Scaled(a.detach().to(torch.float8_e4m3fn), leaf(M, 1)), w.detach().to(torch.float8_e4m3fn).T
        )
    y = kernels.gemm(changed := a * 2, w.T)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


CONFIG = """
functions:
  mish:
    cuda: x * tanhf(log1pf(expf(x)))
    reference: x * tanh(softplus(x))
    derivative: tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x)) ** 2)
kernels:
  - {name: fused, op: gemm, dtype: bf16, backward: true, epilogue: "y = mish(gate + x[n]) * up; ss[m] = sum(y * y); y"}
"""


@pytest.mark.parametrize("used", [None, ["out"]])
def test_a_bundle_with_backward_has_every_kernel_that_training_takes(device, tmp_path, used):
    (tmp_path / "tiles.yaml").write_text(CONFIG)
    library = library_of(tmp_path / "bundle", *loader.load(tmp_path / "tiles.yaml").designs, repack="error")
    fused = runtime.torch.wrap(stand_in.library(library, plans=True) if device == "cpu" else library)["fused"]
    source = "y = (gate + x[n]) * tanh(softplus(gate + x[n])) * up; ss[m] = sum(y * y); y"
    inputs = inputs_for(source, torch.bfloat16)
    got = gradients(lambda a, w, operands: fused(a, w.T, **operands)._asdict(), *inputs, used=used)
    for name, exact in gradients(torchs(source), *inputs, torch.float64, used).items():
        assert (got[name] - exact).norm() < 0.01 * exact.norm()
    if device == "cpu":
        assert [x.name for x in library.launched] == [
            "fused_forward",
            "fused_step1",
            "total_sm_90a",
            "fused_da",
            "fused_db",
        ]


def test_a_bundle_without_it_says_so(tmp_path):
    kernels = runtime.torch.wrap(stand_in.library(library_of(tmp_path, design(epilogue="gelu(acc)")), plans=True))
    with pytest.raises(runtime.NoKernelError, match="backward: true"):
        kernels["kernel"](leaf(M, K, dtype=torch.bfloat16), leaf(K, N, dtype=torch.bfloat16))


@pytest.mark.parametrize("source", [programs.HEAD_NORM, programs.TO_FP8, ROPE.replace("32", "128"), PROGRAMS[11]])
def test_there_are_kernels_for_the_steps_of_programs_that_fill_a_tile(source):
    library, (a, _, operands) = stand_in.library(plans=True), inputs_for(source, torch.bfloat16)
    wide = {
        name: leaf(*x.shape[:-1], 128).requires_grad_(x.requires_grad) for name, x in operands.items() if name != "pos"
    }
    weight = leaf(128 * parse(source).sums, K, dtype=torch.bfloat16)
    gradients(ours(runtime.torch.wrap(library), source), a, weight, operands | wide)
    assert any("d_" in x.spec.get("epilogue", "") for x in library.launched)


@pytest.mark.slow
@pytest.mark.parametrize("source", [PROGRAMS[index] for index in (1, 5, 8, 9, 10, 11, 14)])
def test_the_kernels_of_a_backward_pass_compile(source):
    library = stand_in.library(plans=True)
    gradients(ours(runtime.torch.wrap(library), source), *inputs_for(source, torch.bfloat16))
    steps = [x for x in library.launched if "d_" in x.spec.get("epilogue", "")]
    assert steps
    assert max(cache.compile_cached(library._store._catalog.program(x)).spill_bytes for x in steps) <= 64
