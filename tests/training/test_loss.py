"""`linear_cross_entropy`, against torch's in float64."""

import math

import pytest

import codegen
import runtime

torch = pytest.importorskip("torch")

from runtime.torch import linear_cross_entropy  # noqa: E402

from ..support import stand_in  # noqa: E402
from ..support.torch_programs import leaf  # noqa: E402

ROWS, K, VOCABULARY = 140, 24, 2500


@pytest.fixture(params=["again", "at once"])
def way(request, monkeypatch):
    """The backward pass computes the logits again, or the forward pass has found the gradients."""
    if request.param == "at once":
        monkeypatch.setattr("cutlass_codegen.runtime.torch.loss._MANY_ROWS", 1)


def inputs(dtype=torch.float32, biased=True):
    x, w, bias = (leaf(*shape, dtype=dtype, scale=0.7) for shape in ((2, ROWS, K), (VOCABULARY, K), (VOCABULARY,)))
    target = torch.randint(VOCABULARY, (2, ROWS))
    target[0, :3] = torch.tensor([-100, 0, VOCABULARY - 1])
    return x, w, target, bias if biased else None


def torchs(x, w, target, bias, dtype=torch.float64, softcap=None, **options):
    logits = torch.nn.functional.linear(*(y if y is None else y.to(dtype) for y in (x, w, bias)))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return torch.nn.functional.cross_entropy(logits.mT.double(), target, **options)


def with_gradients(loss, *arrays):
    weights = torch.linspace(0.5, 2, loss.numel(), device=loss.device).reshape(loss.shape)
    wanted = [x for x in arrays if x is not None and x.requires_grad]
    return [x.double() for x in (loss, *torch.autograd.grad((loss * weights).sum(), wanted))]


@pytest.mark.usefixtures("way")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum", "softcap": 3.0}, {"reduction": "none"}, {"ignore_index": 0, "softcap": 2}],
    ids=str,
)
def test_the_loss_and_its_gradients_are_torchs(kernels, options, compiled):
    def ours(x, w, target, bias):
        return linear_cross_entropy(kernels, x, w, target, bias=bias, **options)

    torch._dynamo.reset()
    x, w, target, bias = inputs(biased="reduction" not in options)
    target = target.clamp(min=0) if "ignore_index" in options else target
    call = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else ours
    got, expected = (
        with_gradients(y, x, w, bias) for y in (call(x, w, target, bias), torchs(x, w, target, bias, **options))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("way")
def test_in_bf16_each_is_within_twice_torchs_own_error(kernels):
    x, w, target, bias = inputs(torch.bfloat16)
    exact_inputs = [y.detach().double().requires_grad_() for y in (x, w, bias)]
    exact = with_gradients(torchs(*exact_inputs[:2], target, exact_inputs[2]), *exact_inputs)
    own = with_gradients(torchs(x, w, target, bias, torch.bfloat16), x, w, bias)
    got = with_gradients(linear_cross_entropy(kernels, x, w, target, bias=bias), x, w, bias)
    assert [(a - c).norm() <= 2 * (b - c).norm() for a, b, c in zip(got, own, exact, strict=True)] == [True] * 4


@pytest.mark.usefixtures("way")
def test_a_retained_graph_gives_the_same_gradients_again(kernels):
    x, w, target, bias = inputs()
    loss = 3 * linear_cross_entropy(kernels, x, w, target, bias=bias)
    first, second = (torch.autograd.grad(loss, (x, w, bias), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-6)


def test_a_frozen_weight_costs_no_product():
    counted, (x, w, target, _) = stand_in.library(), inputs()
    linear_cross_entropy(counted, x, w.detach(), target).backward()
    assert len(counted.calls) == 1 + 2 * 3  # the forward pass, and then two for each of three parts


@pytest.mark.usefixtures("way")
def test_ignored_and_unknown_targets(kernels):
    x, w, target, _ = inputs()
    loss = linear_cross_entropy(kernels, x, w, torch.full_like(target, -100))
    assert math.isnan(loss.item())
    assert not any(y.any() for y in torch.autograd.grad(loss, (x, w)))
    target[1, 0] = VOCABULARY
    assert linear_cross_entropy(kernels, x, w, target, reduction="none").isnan().nonzero().tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "reduction must be"),
        ({"softcap": 0}, "softcap must be a positive"),
        ({"w": torch.ones(K, 9)}, r"\[vocabulary, K\]"),
        ({"target": torch.ones(2, ROWS)}, "must hold classes"),
        ({"target": torch.ones(5, dtype=torch.int64)}, r"target has shape \[5\]"),
        ({"bias": torch.ones(3)}, r"must be \[2500\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(runtime.Error, match=message):
        linear_cross_entropy(codegen.jit(), **dict(zip(("x", "w", "target", "bias"), inputs(), strict=True)) | change)


def test_its_custom_op_passes_opcheck(kernels):
    x, w, target, bias = inputs()
    arguments = kernels._key, x[0].detach().requires_grad_(), w, bias, target[0], 3.0
    assert set(torch.library.opcheck(torch.ops.cutlass_codegen.logit_totals, arguments).values()) == {"SUCCESS"}
    arguments = *arguments, torch.rand(ROWS) * (target[0] >= 0), [True] * 3
    assert set(torch.library.opcheck(torch.ops.cutlass_codegen.loss_and_gradients, arguments).values()) == {"SUCCESS"}
