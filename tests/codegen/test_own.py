"""A config's own templates, headers and functions."""

import shutil

import pytest

import runtime
from codegen.render import render

from ..support.helpers import ROOT
from .configs import kernel

FUNCTIONS = "functions:\n  mix: {args: [x, y], cuda: 'fmaf(x, 2, y)', reference: 2 * x + y}\n"


@pytest.fixture
def example(here):
    shutil.copytree(ROOT / "examples/own", here, dirs_exist_ok=True)
    return here


def test_a_kernel_calls_the_cuda_and_its_spec_holds_the_reference(load):
    (design,) = load(FUNCTIONS + kernel("epilogue: relu(mix(acc + b[n], mix(c, 1)))")).designs
    assert design.kernel.spec["epilogue"] == "relu(2 * (acc + b[n]) + (2 * c + 1))"
    source = render(design).source.decode()
    assert "float own_mix(float x, float y) {\n  return fmaf(x, 2, y);\n}" in source
    assert "return fn::relu(own_mix(acc + x_b, own_mix(x_c, 1.0f)));" in source


def test_a_score_calls_a_function(load):
    (design,) = load(FUNCTIONS + kernel("head_dim: 64\n    score: mix(s, j)").replace("gemm", "attention")).designs
    assert "return own_mix(s, j);" in render(design).source.decode()


@pytest.mark.parametrize(
    ("top", "line", "facts"),
    [
        (FUNCTIONS, "epilogue: mix(acc)", [":7: ", "mix takes 2 arguments"]),
        (FUNCTIONS.replace("2 * x", "z"), "", [":2: functions.mix", "'z'"]),
        (FUNCTIONS.replace("mix", "relu"), "", ["'relu' is taken"]),
        (FUNCTIONS.replace("cuda", "cdua"), "", ["Did you mean 'cuda'?"]),
        (FUNCTIONS.replace("2 * x", "x * x * x"), "epilogue: " + "mix(" * 20 + "acc" + ", 1)" * 20, ["limit of 128"]),
        ("include_dirs: [nowhere]\n", "", [":1: include_dirs", "not a folder"]),
        ("", "template: none.j2", [":5: ", "none.j2 is not a file"]),
        ("", "params: {a: 1}", ["params: ", "there is none"]),
    ],
)
def test_a_mistake_is_refused_with_its_place(refusal, top, line, facts):
    message = refusal(top + kernel(line))
    assert [fact for fact in facts if fact not in message] == []


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ("\n{{ params.absent }}", "my.j2:2: "),
        ("\n\n{% block %}", "my.j2:3: "),
        ("{% extends 'gem.cu.j2' %}", "no template named gem.cu.j2"),
        ("{{ kernel.__class__.__init__.__globals__ }}", "unsafe"),
        ("{% extends base %}{% block epilog %}{% endblock %}", "Did you mean 'epilogue'?"),
        ("{% extends base %}\nint x;", "outside every block"),
        ("", "defines no kernel gemm_k"),
    ],
)
def test_a_template_that_fails_is_named_with_its_line(here, refusal, text, fact):
    (here / "my.j2").write_text(text)
    assert fact in refusal(kernel("template: my.j2"))


def test_params_are_written_as_cpp(here, load):
    (here / "my.j2").write_text(
        "{% extends base %}{% block epilogue %}<{{ params.values }} {{ params.on }}>{% endblock %}"
    )
    assert b"<3 true>" in render(load(kernel("template: my.j2\n    params: {values: 3, on: true}")).designs[0]).source


def test_a_bundle_never_takes_over_the_users_headers(example, command):
    status, _, error = command("emit", "--out", ".")
    assert (status, "is your own" in error) == (2, True)


def test_a_function_that_may_not_return_does_not_compile(load, command):
    functions = "functions: {f: {cuda: 'if (x > 0) return x;', reference: relu(x)}}\n"
    load(functions + "kernels: [{name: k, op: conv2d, dtype: fp16, depthwise: true, epilogue: f(acc)}]")
    assert command("emit").status == 0
    status, _, error = command("build")
    assert (status, "missing return" in error) == (1, True)


def test_a_compile_error_names_the_template_and_the_log(example, command):
    (example / "include/shrink.cuh").write_text("#pragma once\n#error out of order\n")
    assert command("emit").status == 0
    with pytest.raises(
        runtime.CompileError, match=r"template shrink\.cu\.j2.*shrink\.cuh\(2\).*out of order"
    ) as caught:
        runtime.load("generated")._store.binary(runtime.load("generated")._store.named("linear_shrink")[0])
    with open(str(caught.value).split("log is in ")[1].rstrip(".")) as log:
        assert log.read() == caught.value.log


@pytest.mark.gpu
def test_the_example_is_right(example, command):
    assert command("emit").status == 0
    status, out, _ = command("verify")
    assert (status, "All 10 checks passed" in out) == (0, True)
