"""Arrays with fewer axes than usual, which mean what they do in torch."""

import pytest

from ..support.gpu import randn

pytestmark = pytest.mark.gpu


def assert_near(torch, got, expected):
    torch.testing.assert_close(got.double(), expected, rtol=2**-7, atol=2**-7 * float(expected.abs().mean()))


@pytest.mark.parametrize(
    ("a", "b"),
    [((72,), (72, 40)), ((9, 72), (72,)), ((72,), (72,)), ((72,), (3, 72, 40)), ((3, 9, 72), (72,))],
    ids=str,
)
def test_a_vector_is_a_row_of_a_or_a_column_of_b(jit, torch, a, b):
    a, b = randn(*a), randn(*b)
    exact = a.double() @ b.double()
    assert_near(torch, jit.gemm(a, b), exact)
    c = torch.randn(exact.shape, device="cuda").bfloat16()
    out = torch.full_like(c, torch.nan)
    assert jit.gemm(a, b, epilogue="acc + c[m, n]", c=c, out=out) is out
    assert_near(torch, out, exact + c)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_an_image_may_lack_its_batch_axis(jit, torch, layout):
    x, w, c = randn(16, 9, 11), randn(24, 16, 3, 3), randn(24, 7, 9)
    exact = torch.nn.functional.conv2d(x.double(), w.double()) + c
    x, w, c, exact = (y.movedim(-3, -1) if layout == "nhwc" else y for y in (x, w, c, exact))
    assert_near(torch, jit.conv2d(x, w, layout=layout, epilogue="acc + c[m, n]", c=c), exact)


@pytest.mark.parametrize("leading", [(3,), ()], ids=str)
def test_a_query_may_lack_its_batch_and_its_heads(jit, torch, leading):
    q, k, v = randn(*leading, 5, 64), randn(*leading, 70, 64), randn(*leading, 70, 64)
    scores = q.double() @ k.double().mT / 8
    out, lse = jit.attention(q, k, v, return_lse=True)
    assert_near(torch, out, scores.softmax(-1) @ v.double())
    assert_near(torch, lse, scores.logsumexp(-1))
    if leading:
        swapped = jit.attention(*(x.transpose(0, 1) for x in (q, k, v)), layout="bshd")
        assert torch.equal(swapped.transpose(0, 1), out)
