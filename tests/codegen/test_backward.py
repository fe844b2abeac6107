"""`backward: true`. `tests/training` checks the gradients themselves."""

import pytest

from codegen.render import render

from .configs import kernel

SQUASH = 'functions: {squash: {args: [x, y], cuda: "x / (1 + y * y)", reference: "x / (1 + y * y)"%s}}\n'
CALLING = kernel("backward: true", 'epilogue: "squash(acc, s[n]) * t[m]"')


def names(config):
    return [x.kernel.name for x in config.designs]


def test_a_family_and_its_neighbours_share_what_they_can(load):
    config = load(
        kernel("backward: true", 'epilogue: "gelu(acc + b[n])"', "sweep: {tile: [128x128x64, 64x64x64]}")
        + kernel("backward: true", name="plain").removeprefix("kernels:\n")
    )
    assert names(config) == [
        "k_128x128x64",
        "k_64x64x64",
        "k_forward",
        "k_step1",
        "k_da",
        "k_db",
        "k_forward2",
        "plain",
    ]
    assert [x.kernel.spec["tile"][0] for x in config.designs if "forward" in x.kernel.name] == [128, 64]


def test_a_quantized_weight_has_no_gradient_of_its_own(load):
    assert names(load(kernel("backward: true", dtype="{a: bf16, b: int4}"))) == [
        "k",
        "k_identity",
        "k_dequantize",
        "k_da",
    ]


def test_a_step_calls_the_configs_function_and_uses_its_derivative(load):
    config = load(SQUASH % ', derivative: ["1 / (1 + y * y)", "-2 * x * y / (1 + y * y) ** 2"]' + CALLING)
    step = config.members["k_step1"].design
    assert "** 2" in step.kernel.spec["epilogue"]
    assert b"squash(" in render(step).source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SQUASH % "" + CALLING, "tiles.yaml:6: kernel 'k': backward: the function 'squash' has no derivative"),
        (SQUASH % ", derivative: x" + CALLING, "derivative needs an expression for each of the args: x, y"),
        (kernel("backward: true", dtype="e4m3"), "backward: a product of e4m3 has no gradients"),
        (kernel("backward: true", dtype="{a: bf16, out: int8}"), "none has a gradient"),
        (kernel("backward: true", 'epilogue: "y[n, m] = acc"'), "'y[n, m]' is written in place"),
    ],
)
def test_what_has_no_backward_pass_is_refused(refusal, text, message):
    assert message in refusal(text)


def test_explain_prints_the_derivative(command, here):
    (here / "tiles.yaml").write_text(kernel("backward: true", 'epilogue: "exp(acc) * s[n]"'))
    assert (
        "  keeps      kept[m, n] = exp(acc)\n"
        "  step 1     d_acc[m, n] = d_out[m, n] * s[n] * kept[m, n]\n"
        "             d_s[n] = sum(d_out[m, n] * kept[m, n] + acc)\n"
    ) in command("explain", "k").out
