"""The float64 reference, against values from the standard library and from working by hand."""

import math
import statistics

import ml_dtypes
import numpy
import pytest

from runtime import epilogue

from ..support import reference

A = numpy.array([[1.0, 2.0], [3.0, 4.0]])
B = numpy.array([[5.0, 6.0], [7.0, 8.0]])  # A @ B is [[19, 22], [43, 50]]
STORED = {"fp16": numpy.float16, "bf16": ml_dtypes.bfloat16, "fp32": numpy.float32}

EXPECTED = {
    "relu(acc)": lambda x: max(x, 0),
    "relu6(acc)": lambda x: min(max(x, 0), 6),
    "leaky_relu(acc)": lambda x: max(x, x / 100),
    "leaky_relu(acc, 0.25)": lambda x: max(x, x / 4),
    "gelu(acc)": lambda x: x * statistics.NormalDist().cdf(x),
    "gelu_tanh(acc)": lambda x: x / (1 + math.exp(-1.5957691216 * x - 0.0713548163 * x**3)),
    "silu(acc)": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "sigmoid(acc)": lambda x: (1 + math.tanh(x / 2)) / 2,
    "tanh(acc)": math.tanh,
    "hardswish(acc)": lambda x: 0 if x < -3 else x if x > 3 else x * (x + 3) / 6,
    "exp(acc)": math.exp,
    "log(acc + 5)": lambda x: math.log(x + 5),
    "sqrt(abs(acc))": lambda x: abs(x) ** 0.5,
    "min(acc, 1) - max(acc, 2)": lambda x: min(x, 1) - max(x, 2),
    "clamp(acc, -1, 2)": lambda x: sorted((-1, x, 2))[1],
    "where(acc > 0, 3, -acc)": lambda x: 3 if x > 0 else -x,
    "(acc < 0) + 2 * (acc <= 0) + 4 * (acc >= 0)": lambda x: 3 if x < 0 else 4 if x else 6,
    "(acc == 0) - (acc != 0)": lambda x: -1 if x else 1,
    "rsqrt(acc + 5)": lambda x: (x + 5) ** -0.5,
    "exp2(acc)": lambda x: 2**x,
    "erf(acc)": math.erf,
    "round_fp16(acc + 1536) + round_bf16(acc + 192)": lambda x: 1728 + 2 * round(x),
    "normal_cdf(acc)": statistics.NormalDist().cdf,
    "sin(acc) - 2 * cos(acc)": lambda x: math.sin(x) - 2 * math.cos(x),
    "softplus(acc)": lambda x: math.log(1 + math.exp(x)),
    "round(acc) + 10 * floor(acc)": lambda x: round(x) + 10 * math.floor(x),
    "-acc ** 2 / 4": lambda x: -x * x / 4,
}


def estimate(source=None, a=A, b=B, out="fp32", **operands):
    operands = {name: numpy.array(x, dtype=float) for name, x in operands.items()}
    return reference.gemm(a, b, epilogue.parse(source), operands, out)


def test_every_function_of_the_language_has_an_expected_value():
    assert set(epilogue.FUNCTIONS) <= {node.op for source in EXPECTED for node in epilogue.parse(source).tree.walk()}


@pytest.mark.parametrize("source", EXPECTED)
def test_a_function_gives_its_textbook_values(source):
    points = [-4.0, -1.0, -0.25, 0.0, 0.5, 2.0, 7.0]
    got = estimate(source, numpy.ones((1, 1)), numpy.array([points])).value
    assert got[0].tolist() == pytest.approx([EXPECTED[source](x) for x in points], rel=1e-7, abs=1e-12)


@pytest.mark.parametrize(
    ("source", "operands", "expected"),
    [
        (None, {}, [[19, 22], [43, 50]]),
        ("acc + x[n]", {"x": [100, 200]}, [[119, 222], [143, 250]]),
        ("acc + x[m]", {"x": [100, 200]}, [[119, 122], [243, 250]]),
        ("acc - x[m, n]", {"x": [[1, 2], [3, 4]]}, [[18, 20], [40, 46]]),
        ("x * acc + y[()]", {"x": 2, "y": [1]}, [[39, 45], [87, 101]]),
        ("gate - 2 * up + x[n]", {"x": [1]}, [[-24], [-56]]),
        ("acc + beta * c[m, n]", {"beta": 0, "c": [[math.nan] * 2] * 2}, [[19, 22], [43, 50]]),
    ],
)
def test_operands_follow_their_axes(source, operands, expected):
    assert estimate(source, **operands).value.tolist() == expected


def test_an_empty_k_leaves_only_the_operands():
    operands = {"beta": 2, "c": [[3]], "bias": [1]}
    result = estimate("acc + beta * c[m, n] + bias[n]", numpy.ones((1, 0)), numpy.ones((0, 1)), **operands)
    assert result.value.tolist() == [[7]]


@pytest.fixture(params=STORED)
def case(request):
    """A right result as fp32 arithmetic gives it, and a function that finds the worst element of a result."""
    random = numpy.random.default_rng(0)
    a, b = (random.normal(size=x).astype(ml_dtypes.bfloat16).astype(numpy.float32) for x in ((2, 24, 512), (512, 40)))
    expected = estimate("abs(acc)", a.astype(float), b.astype(float), request.param)
    got = numpy.abs(a @ b).astype(STORED[request.param]).astype(float)
    return got, lambda result: reference.worst(result, expected, request.param)


def test_rounding_alone_is_within_the_tolerance(case):
    got, worst = case
    assert 0 < worst(got).ratio <= 1


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02, lambda x: math.nan, lambda x: math.inf, lambda x: 0.0])
def test_one_wrong_or_unwritten_element_is_named(case, spoil):
    got, worst = case
    got[1, 17, 33] = spoil(got[1, 17, 33])
    assert worst(got).at == (1, 17, 33)
    assert worst(got).ratio > 1


def test_a_nan_is_right_only_where_one_is_due():
    expected = estimate("sqrt(acc - 22) * 0")
    assert reference.worst(numpy.array([[math.nan, 0], [0, 0]]), expected, "fp32").ratio == 0
    assert reference.worst(numpy.zeros((2, 2)), expected, "fp32").ratio > 1


def test_infinity_is_right_only_beyond_the_outputs_range():
    expected = estimate("acc * 1536", out="fp16")
    assert reference.worst(numpy.array([[29184, 33792], [math.inf, math.inf]]), expected, "fp16").ratio == 0
    assert reference.worst(numpy.array([[29184, math.inf], [math.inf, math.inf]]), expected, "fp16").ratio > 1
    assert reference.worst(numpy.array([[29184, 33792], [math.inf, -math.inf]]), expected, "fp16").ratio > 1


def as_the_kernel_does(source, x):
    """In fp32, with a sigmoid that flushes its subnormal results to 0."""
    x, log2e = x.astype("float32"), numpy.float32(math.log2(math.e))
    linear, cubic = (numpy.float32(-2 * math.sqrt(2 / math.pi) * c) * log2e for c in (1, 0.044715))
    with numpy.errstate(over="ignore"):
        share = 1 / (1 + numpy.exp2(x * (x * x * cubic + linear) if source == "gelu_tanh" else -log2e * x))
    return numpy.where(share < 2.0**-126, 0, share) * (1 if source == "sigmoid" else x)


@pytest.mark.parametrize("source", ["gelu_tanh", "silu", "sigmoid"])
def test_a_right_activation_passes_far_into_its_tail_and_a_wrong_one_does_not(source):
    x = numpy.linspace(-104, 20, 124 * 64 + 1)[None]
    expected, got = estimate(f"{source}(acc)", numpy.ones((1, 1)), x), as_the_kernel_does(source, x).astype(float)
    assert reference.worst(got, expected, "fp32").ratio <= 1
    got[x == -7] *= 1.001
    assert reference.worst(got, expected, "fp32").ratio > 1
