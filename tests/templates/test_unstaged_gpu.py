"""The kernels with no stages: any strides, any K, and what lies beside their inputs."""

import math
import random

import pytest

from ..support.gpu import GUARD, assert_matches, poisoned, randn
from ..support.helpers import design, library_of

pytestmark = pytest.mark.gpu
TILINGS = {"narrow": {"tile": "16x8x128"}, "wide": {"tile": "64x32x32", "warps": "2x2"}}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory, portable_arch):
    designs = (design(name, arch=portable_arch, stages=0, **keys) for name, keys in TILINGS.items())
    return library_of(tmp_path_factory.mktemp("bundle"), *designs, repack="error")


def among_nans(draw, rows, columns):
    """A random view of a matrix that is NaN everywhere else."""
    step, skipped = draw.choice([1, 1, 1, 2]), draw.choice([0, 0, 0, 1, 8])
    pitch = math.ceil((columns * step + skipped) / 8) * 8 + draw.choice([0, 0, 8, 3])
    view = randn(rows + 1, pitch).fill_(math.nan)[:rows, skipped::step][:, :columns]
    return view.copy_(randn(rows, columns))


@pytest.mark.parametrize("name", TILINGS)
def test_any_view_is_read_as_it_lies_and_nothing_beside_it(kernels, torch, name):
    draw = random.Random(0)
    for _ in range(150):
        m, n, k = draw.choice([1, 7, 17, 130]), draw.choice([1, 10, 72]), draw.choice([1, 8, 30, 129, 264, 1031, 2056])
        a, b = (among_nans(draw, x, k) if draw.random() < 0.8 else among_nans(draw, k, x).T for x in (m, n))
        out, buffer = poisoned(m, n)
        assert_matches(kernels[name](a, b.T, out=out, sms=draw.choice([None, 1, 3])), a, b.T)
        assert buffer.isnan().sum() == 2 * GUARD


@pytest.mark.parametrize("name", TILINGS)
def test_an_empty_k_gives_zeros_and_a_repeated_row_is_not_copied(kernels, torch, name):
    assert (kernels[name](randn(5, 0), randn(0, 9), out=poisoned(5, 9)[0]) == 0).all()
    a, b = randn(1, 64).expand(3, 40, 64), randn(3, 64, 24, order="col")
    assert_matches(kernels[name](a, b), a, b)


def test_no_offset_is_32_bit(kernels, torch):
    memory = torch.empty(2**32 + 64, dtype=torch.bfloat16, device="cuda")
    rows = memory.as_strided((3, 40), (2**31, 1)).copy_(randn(3, 40))
    assert_matches(kernels["narrow"](rows, rows.T), rows, rows.T)
    assert_matches(kernels["narrow"](rows.T, rows), rows.T, rows)
