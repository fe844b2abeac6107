"""Every function of the epilogue language, against torch's own."""

import math

import pytest

from ..support.gpu import assert_matches, randn

pytestmark = pytest.mark.gpu

CASES = {
    "relu(acc)": lambda f, x: f.relu(x),
    "relu6(acc)": lambda f, x: f.relu6(x),
    "leaky_relu(acc)": lambda f, x: f.leaky_relu(x),
    "leaky_relu(acc, 0.25)": lambda f, x: f.leaky_relu(x, 0.25),
    "gelu(acc)": lambda f, x: f.gelu(x),
    "gelu_tanh(acc)": lambda f, x: f.gelu(x, approximate="tanh"),
    "silu(acc)": lambda f, x: f.silu(x),
    "sigmoid(acc)": lambda f, x: x.sigmoid(),
    "tanh(acc)": lambda f, x: x.tanh(),
    "hardswish(acc)": lambda f, x: f.hardswish(x),
    "exp(acc)": lambda f, x: x.exp(),
    "log(acc)": lambda f, x: x.log(),
    "sqrt(acc)": lambda f, x: x.sqrt(),
    "abs(acc) ** 1.5": lambda f, x: x.abs() ** 1.5,
    "min(acc, 1) - -max(acc, 2) ** 2": lambda f, x: x.clamp(max=1) + x.clamp(min=2) ** 2,
    "clamp(acc, -1, 2) / (3 / acc)": lambda f, x: x.clamp(-1, 2) / (3 / x),
    "where(acc >= 1, acc, -acc) * (acc != 2)": lambda f, x: x.where(x >= 1, -x) * (x != 2),
}


@pytest.mark.parametrize("group", range(3))
def test_functions_have_fp32_accuracy(jit, torch, group):
    """One kernel holds several, chosen by column. Its product is exact, so only the function is measured."""
    cases = list(CASES)[group::3]
    formula = "acc"
    for index, case in enumerate(cases):
        formula = f"where(which[n] == {index}, {case}, {formula})"
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([0, 1, 2, math.nan])]).cuda().half()[:, None]
    which = torch.arange(len(cases), device="cuda").float()
    got = jit.gemm(x, x.new_ones(1, len(cases)), epilogue=formula, which=which, out_dtype=torch.float32)
    for index, case in enumerate(cases):
        expected = CASES[case](torch.nn.functional, x.double())[:, 0]
        torch.testing.assert_close(got[:, index].double(), expected, rtol=3e-6, atol=5e-7, equal_nan=True, msg=case)


@pytest.mark.parametrize(("order", "half"), [("col", 1000), ("col", 3), ("row", 1001)])
def test_gate_and_up_are_the_halves_of_b(jit, torch, order, half):
    a, b = randn(300, 64), randn(64, 2 * half, order=order, scale=0.125)
    got = jit.gemm(a, b, epilogue="silu(gate) * up")
    gate, up = (a.double() @ b.double()).chunk(2, dim=1)
    torch.testing.assert_close(got.double(), torch.nn.functional.silu(gate) * up, rtol=2**-8, atol=1e-5)
    assert_matches(got, a, b, "silu(gate) * up")


@pytest.mark.parametrize("function", ["gelu_tanh", "silu", "sigmoid"])
def test_the_check_passes_an_activation_far_into_its_tail(jit, torch, function):
    x = torch.linspace(-110, 30, 140 * 64 + 1, device="cuda").half()[:, None]
    got = jit.gemm(x, x.new_ones(1, 8), epilogue=f"{function}(acc)", out_dtype=torch.float32)
    assert_matches(got, x, x.new_ones(1, 8), f"{function}(acc)")
