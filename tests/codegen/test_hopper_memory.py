"""How a Hopper kernel's shared memory is divided, and what the cost model makes of its loads."""

import pytest

from codegen.errors import RuleError
from codegen.rehearsal import typical_device
from runtime.product.choose import estimate_product
from runtime.product.invariance import order_of
from runtime.product.schedule import Problem

from ..support.helpers import design


@pytest.mark.parametrize(
    ("keys", "stages", "buffers", "box"),
    [
        ({"tile": "128x256x64"}, 4, 2, 64),
        ({"tile": "192x192x64"}, 4, 1, 64),
        ({"tile": "128x192x64"}, 5, 1, 64),
        ({"tile": "128x192x64", "pingpong": True}, 4, 4, 64),
        ({"tile": "128x96x64"}, 7, 3, 32),
        ({"tile": "128x112x64"}, 7, 1, 64),
        ({"tile": "128x144x64"}, 6, 2, 32),
        ({"tile": "128x16x64"}, 12, 1, 16),
        ({"tile": "128x112x64", "epilogue": "y[rows[m], n] = acc"}, 7, 4, 16),
    ],
)
def test_few_stages_come_before_a_second_buffer_and_narrow_boxes_are_widened(keys, stages, buffers, box):
    budget = design(**keys).context["budget"]
    assert (budget.stages, budget.store_buffers, budget.store.inner) == (stages, buffers, box)


def test_stages_that_leave_no_room_for_wider_boxes_keep_the_narrow_ones():
    assert [design(tile="128x120x16", stages=x).context["budget"].store.inner for x in (26, 28)] == [64, 32]
    assert design(tile="128x72x64", stages=9, dtype="bf16", cluster="1x1").context["budget"].store.inner == 8


def test_an_8_bit_output_needs_whole_vectors_whatever_its_boxes():
    with pytest.raises(RuleError, match="40 columns"):
        design(tile="128x40x64", stages=4, dtype={"a": "bf16", "out": "e4m3"})


def test_a_thin_kernel_sums_in_an_order_of_its_own():
    weight = {"dtype": {"a": "bf16", "b": "int4"}}
    thin, shared, taller = (
        order_of(design(tile=tile, cluster=cluster, **weight).kernel)
        for tile, cluster in (("8x128x128", "1x1"), ("8x128x128", "1x2"), ("16x128x128", "1x1"))
    )
    assert thin != shared == taller


def test_a_cluster_shortens_the_queue_for_a_small_weight_whose_rows_straddle_sectors():
    def gain(k):
        problem, device = Problem.of(50_000, 40, k, 1, 2, (2 * k, 2 * k, 80)), typical_device("sm_90a")
        kernels = (design(tile="128x64x64", cluster=x, pingpong=True).kernel for x in ("1x1", "2x1"))
        alone, paired = (estimate_product(x, problem, device, 132, None).us for x in kernels)
        return alone / paired

    assert gain(72) > 1.05 > gain(128)
