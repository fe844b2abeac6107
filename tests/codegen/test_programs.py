"""Epilogue programs in the generator: their reference, their config and their C++."""

import math
import random
import re

import numpy
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from codegen.checks.calls import poison_for
from codegen.ops import OPERATIONS
from codegen.ops.gemm.reference import gemm
from codegen.product.calls import indexed_shapes, types_in
from codegen.render import render
from runtime.epilogue import ProgramError, parse

from ..support import programs
from ..support.helpers import design

M, N = 5, 96


class Array:
    """An operand or an output, for Python to index."""

    def __init__(self, values):
        self.values = values

    def __getitem__(self, indices):
        indices, inside = self._located(indices)
        return numpy.where(inside, self.values[indices], 0 if self.values.dtype == int else math.nan)

    def __setitem__(self, indices, value):
        (*indices, inside), reduces = numpy.broadcast_arrays(*self._located(indices, True)), isinstance(value, tuple)
        function, terms = value if reduces else (lambda x: x[0], value)
        gathered = {}
        for at in zip(*numpy.nonzero(inside), strict=True):
            gathered.setdefault(tuple(x[at] for x in indices), []).append(numpy.broadcast_to(terms, inside.shape)[at])
        for place, own in gathered.items():
            self.values[place] = function(numpy.array(own))

    def _located(self, indices, flat=False):
        indices = indices if isinstance(indices, tuple) else (indices,)
        inside = numpy.ones((M, N), bool)
        for index, extent in zip(indices, self.values.shape, strict=False):
            inside &= (index >= 0) & (index < extent)
        indices = tuple(numpy.where(inside, index, 0) for index in indices)
        return (*indices, inside) if flat else (indices, inside)


def rotate_half(x, width, period=None):
    periods = numpy.broadcast_to(x, (M, N)).reshape(M, -1, period or width)
    first, second, rest = numpy.split(periods, [width // 2, width], -1)
    return numpy.concatenate([-second, first, numpy.zeros_like(rest)], -1).reshape(M, N)


FUNCTIONS = {
    **{name: getattr(numpy, name) for name in ("tanh", "abs", "sin", "cos", "where")},
    "relu": lambda x: numpy.maximum(x, 0),
    "silu": lambda x: x / (1 + numpy.exp(-x)),
    "softplus": lambda x: numpy.logaddexp(x, 0),
    "erf": numpy.vectorize(math.erf),
    "sum": lambda x: (numpy.sum, x),
    "min": lambda x: (numpy.min, x),
    "max": lambda x, y=None: (numpy.max, x) if y is None else numpy.maximum(x, y),
    "logsumexp": lambda x: (numpy.logaddexp.reduce, x),
    "rotate_half": rotate_half,
    "rotate_pairs": lambda x: rotate_half(x, 2),
}


def run_as_python(source, acc, operands, shapes):
    """Python's own reading of the text, which shares nothing with our parser or our reference."""
    outputs = {name: Array(numpy.full(shape, poison_for("fp32"))) for name, shape in shapes.items()}
    names = {name: x if isinstance(x, float) else Array(x) for name, x in operands.items()}
    names |= {"m": numpy.arange(M)[:, None], "n": numpy.arange(N), "gate": acc[:, :N], "up": acc[:, N:], "acc": acc}
    names |= {"even": acc[:, ::2], "odd": acc[:, 1::2], "as_float": lambda x: x * 1.0}
    source = source.replace("acc[2 * n]", "even").replace("acc[2 * n + 1]", "odd")
    source = re.sub(r"\((n < 21|m % 3 == 1|n == target\[m\])\)", r"as_float(\1)", source)
    lines = [x.strip() for line in source.splitlines() for x in line.partition("#")[0].split(";")]
    lines[-1] = "out[m, n] = " * ("out" in shapes) + lines[-1]
    with numpy.errstate(all="ignore"):
        exec("\n".join(lines), FUNCTIONS | names | outputs)
    return [x.values for x in outputs.values()]


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_the_parser_the_printer_and_the_reference_agree_with_python_on_random_programs(seed):
    source, draw = programs.random_program(random.Random(seed)), numpy.random.default_rng(seed)
    try:
        program = parse(source)
    except ProgramError as error:
        assert "limit" in str(error)  # noqa: PT017
        reject()
    assert parse(program.text) == program
    assert parse(program.text).text == program.text

    spec = design(dtype="fp32", tile="16x64x32", warps="1x4").kernel.spec | {"epilogue": program.text}
    spec["operands"] = {name: "int32" if name in ("pos", "slot", "target") else "fp32" for name in program.arrays}
    call = OPERATIONS["gemm"].call(spec, {"m": M, "n": N * program.sums, "k": 3, "batch": 1})
    a, b = (draw.standard_normal(x.shape) for x in call.arrays.values())
    operands = {
        name: 0.75 if x is None else x.draw(draw) if x.draw else draw.standard_normal(x.shape)
        for name, x in call.operands.items()
    }
    expected = run_as_python(source, a @ b, operands, {name: x.shape for name, x in call.outputs.items()})
    reference = gemm(a, b, types_in(spec), operands, indexed_shapes(call))
    for name, values in zip(call.outputs, expected, strict=True):
        numpy.testing.assert_allclose(reference.expected(name).value.reshape(values.shape), values, 1e-6, 1e-6)
    for values in expected:  # and the check notices one wrong element in any output
        if numpy.isfinite(values).any():
            values[tuple(numpy.argwhere(numpy.isfinite(values))[-1])] += 0.5
            assert reference.worst(expected)[0].ratio > 1
            break


def test_the_check_notices_the_wrong_branch_of_a_where():
    types = types_in(design(epilogue="where((acc > 0) * (acc < 9), acc, 5)").kernel.spec)
    assert gemm(numpy.ones((1, 1)), -numpy.ones((1, 1)), types, {}).worst([-numpy.ones((1, 1))])[0].ratio > 1


def test_the_reference_compares_integers_exactly():
    types = types_in(design(epilogue="acc * (i[m] == j[n])", operands={"i": "int64", "j": "int32"}).kernel.spec)
    operands = {"i": numpy.array([2**24 + 1]), "j": numpy.array([2**24, 2**24 + 1])}
    assert gemm(numpy.ones((1, 1)), numpy.ones((1, 2)), types, operands).expected().value.tolist() == [[0, 1]]


def source_of(epilogue, **keys):
    return render(design(epilogue=epilogue, **keys)).source.decode()


def test_the_cpp_has_a_line_for_each_statement_with_the_programs_names():
    lines = [line.strip() for line in source_of(programs.RESIDUAL).splitlines()]
    expected = [
        "const float x_h = acc + x_residual;",
        "x_carried = x_h;",
        "sum_ss(x_h * x_h);",
        "return x_h * x_gamma;",
    ]
    assert [line for line in lines if line in expected] == expected
    assert "array_c(array_pos, ColumnIndex{} % 128)" in source_of(programs.ROPE)


def test_a_comment_never_reaches_the_cpp_and_a_keyword_may_be_a_name():
    source = source_of("float = acc # */ int x; \\\ncount[m, n] = float  # \\\nfloat")
    assert ("int x" in source, "x_count = x_float;" in source) == (False, True)


def config(program, *keys):
    lines = ["kernels:", "  - name: k", "    op: gemm", "    dtype: bf16", *(f"    {key}" for key in keys)]
    return "\n".join([*lines, "    epilogue: |", *(f"      {line}" for line in program.split("\n"))]) + "\n"


def test_a_config_gives_each_output_its_type(load):
    (kernel,) = (x.kernel for x in load(config(programs.RESIDUAL, "outputs: {ss: BF16}")).designs)
    assert kernel.spec["outputs"] == {"carried": "bf16", "ss": "bf16"}
    assert design(epilogue=programs.LOSS).kernel.spec["operands"] == {"target": "int32"}


@pytest.mark.parametrize(
    ("program", "keys", "message"),
    [
        (
            "h = acc\n\n# a note\ny = z + h\nz = h\ny",
            [],
            ":9: kernel 'k': epilogue: line 4, column 5: 'z' is used before",
        ),
        ("s[m] = sum(acc)", ["outputs: {t: fp32}"], ":5: kernel 'k': outputs: 't' is not an output"),
        ("s[m] = sum(acc)", ["outputs: {s: int8}"], "a reduction must be fp16, bf16 or fp32"),
        ("acc * c[p[m]]", ["operands: {p: fp32}"], "it must be int32 or int64"),
        (
            programs.HEAD_NORM,
            ["tile: 128x192x64"],
            "must be a multiple of 128, and it is 192. The nearest that works is",
        ),
    ],
)
def test_a_fault_in_a_config_is_placed(refusal, program, keys, message):
    assert message in refusal(config(program, *keys))


def test_a_function_of_the_configs_own_keeps_a_name_that_the_language_has_too(load):
    own = "functions: {sum: {cuda: x + 1, reference: x + 1}, erf: {cuda: 2 * x, reference: 2 * x}}\n"
    (kernel,) = load(own + config("t[m] = max(erf(acc))\nrotate_pairs(sum(acc))")).designs
    assert kernel.kernel.spec["epilogue"] == "t[m] = max(2 * acc); rotate_pairs(acc + 1)"
    assert b"max_t(own_erf(acc));\n" in render(kernel).source
    assert b"return rotate_pairs(own_sum(acc));" in render(kernel).source


def test_explain_lists_the_outputs_and_the_passes(load, command):
    load(config(programs.HEAD_NORM).replace("bf16", "{a: bf16, b: int4}"))
    out = command("explain", "k").out
    assert "out[m, n] in bf16, ss[m, n // 128] in fp32" in out
    assert "2 passes over each 128 columns, in strips of 16x128, which the warps trade" in out
