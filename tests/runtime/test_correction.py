"""The network that corrects the cost model on an H100."""

import math

import pytest

from runtime.core.driver import Device
from runtime.formats import Format
from runtime.product import correction, cost
from runtime.product.schedule import Problem, Tiling

H100 = Device(0, "H100", (9, 0), 132, 3.35e6)
TILING = Tiling((128, 128, 64), (8, 1), (2, 1), 6, False, 1, "auto")
PROBLEM = Problem.of(3000, 840, 2136, 1, 2, (4272, 4272, 1680))


def factor(problem=PROBLEM, tiling=TILING, device=H100, sms=None):
    workers = cost.likely_workers(sms or device.sms, tiling, device)
    us, schedule = cost.best_schedule(problem, tiling, device, workers, ("auto", None))
    return us / cost.model_of(problem, tiling, device).estimate(schedule)


def test_a_dense_product_on_a_whole_h100_is_corrected():
    assert factor() != 1


@pytest.mark.parametrize(
    "unlike",
    [
        {"device": H100._replace(bytes_per_us=4.8e6)},
        {"device": H100._replace(sms=114, bytes_per_us=2e6)},
        {"sms": 64},
        {"problem": PROBLEM._replace(grouped=True)},
        {"problem": PROBLEM._replace(a_share=1 / 9)},
        {"problem": PROBLEM._replace(k=0)},
        {"tiling": TILING._replace(format=Format.of("e4m3", "e4m3"), tile=(128, 128, 128))},
        {"tiling": TILING._replace(column_totals=1)},
    ],
)
def test_work_unlike_any_that_was_timed_is_left_to_the_model(unlike):
    assert factor(**unlike) == 1


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2**30, 8, 8, 1), (8, 8, 2**30, 1), (64, 64, 64, 2**20)])
@pytest.mark.parametrize("tiling", [TILING, TILING._replace(tile=(64, 8, 16), warps=(4, 1), stages=2)])
def test_a_correction_is_bounded_far_from_the_shapes_that_were_timed(sizes, tiling):
    assert abs(math.log(factor(Problem(*sizes, 4), tiling))) <= math.log(correction.LIMIT) + 1e-9
