"""Strides, alignment, batches and aliasing."""

import math

import pytest

import runtime

from ..support.gpu import GUARD, assert_matches, poisoned, randn
from ..support.helpers import design, library_of

pytestmark = pytest.mark.gpu
FULL = "acc + beta * c[m, n] + bias[n] + shift[m]"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory, arch):
    return library_of(
        tmp_path_factory.mktemp("bundle"), design("plain", arch=arch), design("full", arch=arch, epilogue=FULL)
    )


def full_arguments(m=64, n=64, k=64):
    return {"a": randn(m, k), "b": randn(k, n, order="col"), "c": randn(m, n), "bias": randn(n), "shift": randn(m)}


def check_full(kernels, a, b, out=None, beta=0.5, **operands):
    got = kernels["full"](a, b, out=out, beta=beta, **operands)
    assert_matches(got, a, b, FULL, beta=beta, **operands)


@pytest.mark.parametrize("name", ["a", "b", "c", "out", "bias", "shift", "batch"])
def test_no_offset_is_32_bit(kernels, torch, name):
    wide = torch.empty(16 * 2**27 + 4096, dtype=torch.bfloat16, device="cuda")
    n = 17 if name in ("b", "bias") else 64
    arguments = full_arguments(17, n) | {"out": randn(17, n)}
    if name == "batch":
        a = wide.as_strided((17, 8, 64), (2**27, 64, 1)).copy_(randn(17, 8, 64))
        b = wide.as_strided((17, 64, 8), (2**27, 1, 64), 1024).copy_(randn(17, 64, 8))
        assert_matches(kernels["plain"](a, b, out=wide.as_strided((17, 8, 8), (2**27, 8, 1), 2048)), a, b)
        return
    strides = {"b": (1, 2**27), "bias": (2**27,), "shift": (2**27,)}.get(name, (2**27, 1))
    arguments[name] = wide.as_strided(arguments[name].shape, strides).copy_(arguments[name])
    check_full(kernels, **arguments)
    if name == "a":
        a = arguments["a"].copy_(torch.arange(1, 18, device="cuda")[:, None].expand(17, 64))
        assert kernels["plain"](a, torch.ones_like(arguments["b"]))[16].tolist() == [1088] * 64


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
@pytest.mark.parametrize("width", [64, 61])
def test_the_other_half_of_a_buffer_is_neither_read_nor_written(kernels, name, width):
    arguments = full_arguments(64, width, width) | {"out": randn(64, width)}
    buffer = poisoned(len(arguments[name]), 128)[0]
    arguments[name] = buffer[:, :width].copy_(arguments[name])
    check_full(kernels, **arguments)
    assert buffer[:, width:].isnan().all()


VIEWS = {
    "offset": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "leading dimension 65": lambda x: x.new_empty(len(x), 65)[:, :64].copy_(x),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other element": lambda x: x.new_empty(64, 128)[:, ::2].copy_(x),
    "repeated row": lambda x: x[:1].expand(64, 64),
    "repeated column": lambda x: x[:, :1].expand(64, 64),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
def test_any_strides_work(kernels, name, view):
    arguments = full_arguments() | {"out": poisoned(64, 64)[0]}
    arguments[name] = VIEWS[view](arguments[name].contiguous())
    if name == "out" and view.startswith("repeated"):
        with pytest.raises(runtime.ArgumentError, match="overlap each other"):
            check_full(kernels, **arguments)
    else:
        check_full(kernels, **arguments)


@pytest.mark.parametrize(
    "shape", [(3, 5, 7), (1, 1, 1), (1, 300, 1), (300, 1, 9), (1001, 1003, 1005), (2500, 4097, 65)]
)
def test_any_size_works_and_stays_inside_the_output(kernels, shape):
    out, buffer = poisoned(*shape[:2])
    check_full(kernels, out=out, **full_arguments(*shape))
    assert buffer[:GUARD].isnan().all()
    assert buffer[-GUARD:].isnan().all()


def test_k_of_zero_gives_the_epilogue_of_zero(kernels):
    arguments = full_arguments(70, 50, 0)
    operands = {"c": arguments["c"].fill_(3), "bias": arguments["bias"].fill_(1), "shift": arguments["shift"].zero_()}
    assert (kernels["full"](arguments["a"], arguments["b"], beta=2, **operands) == 7).all()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 4, 8)])
def test_empty_outputs_keep_their_shape(kernels, shape):
    assert kernels["plain"](randn(*shape[:-1], 16), randn(16, shape[-1])).shape == shape


def test_a_zero_beta_ignores_nan(kernels):
    arguments = full_arguments()
    arguments["c"].fill_(math.nan)
    assert not kernels["full"](arguments.pop("a"), arguments.pop("b"), beta=0, **arguments).isnan().any()


@pytest.mark.parametrize("n", [4096, 1001])
def test_out_may_be_c(kernels, n):
    arguments = full_arguments(2100, n, 72)
    a, b, before = arguments.pop("a"), arguments.pop("b"), arguments["c"].clone()
    assert kernels["full"](a, b, out=arguments["c"], beta=1.5, **arguments) is arguments["c"]
    assert_matches(arguments["c"], a, b, FULL, beta=1.5, **{**arguments, "c": before})


def test_out_may_interleave_with_a_but_not_overlap_it(kernels):
    buffer, b = randn(64, 128), randn(64, 64)
    with pytest.raises(runtime.ArgumentError, match="out overlaps a"):
        kernels["plain"](buffer[:, :64], b, out=buffer[:, 32:96])
    assert_matches(kernels["plain"](buffer[:, :64], b, out=buffer[:, 64:]), buffer[:, :64], b)


@pytest.mark.parametrize(
    ("batch_a", "batch_b"),
    [
        ((5,), (5,)),
        ((5,), ()),
        ((), (5,)),
        ((1,), (3,)),
        ((2, 1), (1, 3)),
        ((2, 3), (3,)),
        ((2, 1, 2, 1, 2), (3, 1, 2, 1)),
    ],
)
@pytest.mark.parametrize("m", [1, 72])
def test_batch_axes_broadcast(kernels, torch, batch_a, batch_b, m):
    batch = torch.broadcast_shapes(batch_a, batch_b)
    a, b = randn(*batch_a, m, 40), randn(*batch_b, 40, 24, order="col")
    check_full(kernels, a, b, c=randn(*batch, m, 24), bias=randn(24), shift=randn(*batch, m))
    check_full(kernels, a, b, c=randn(m, 24), bias=randn(*batch_a, 24), shift=randn(m))


def test_permuted_batch_axes_work_for_inputs_and_out(kernels):
    q, k = (randn(2, 50, 3, 32).transpose(1, 2) for _ in range(2))
    out = poisoned(2, 50, 3, 50)[0].transpose(1, 2)
    assert_matches(kernels["plain"](q, k.mT, out=out), q, k.mT)


def test_bad_arguments_are_refused_and_a_good_call_still_works(kernels, torch):
    a, b = randn(8, 16), randn(16, 8)
    for error, message, call in [
        (ValueError, "b is on cpu", lambda: kernels.gemm(a, b.cpu())),
        (ValueError, "b is on the CPU", lambda: kernels.gemm(a, b.float().cpu().numpy())),
        (TypeError, "a is bf16 and b is fp16", lambda: kernels.gemm(a, b.half())),
        (ValueError, "disagree about K", lambda: kernels.gemm(a, a)),
        (ValueError, "needs a gradient", lambda: kernels.gemm(a, torch.nn.Parameter(b))),
        (TypeError, "dense tensor", lambda: kernels.gemm(a.to_sparse(), b)),
        (runtime.NoKernelError, "dtype: {a: fp16", lambda: kernels.gemm(a.half(), b.half())),
    ]:
        with pytest.raises(error, match=message) as caught:
            call()
        assert isinstance(caught.value, runtime.Error)
    with torch.no_grad():
        assert_matches(kernels.gemm(a, torch.nn.Parameter(b)), a, b)
