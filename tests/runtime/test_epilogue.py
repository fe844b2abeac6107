"""The epilogue language."""

import ast
import re

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runtime
from codegen.render import render
from runtime.epilogue import Node, parse

from ..support import reference
from ..support.helpers import design

ACC = Node("term", text="acc")


def test_none_means_the_product():
    assert parse(None).tree == ACC


def test_a_tree_follows_the_usual_precedence():
    power = Node("**", (ACC, Node("number", text="2")))
    product = Node("*", (Node("neg", (power,)), Node("scalar", text="x")))
    assert parse("relu(-acc ** 2 * x + y[n])").tree == Node("relu", (Node("+", (product, Node("column", text="y"))),))


def test_operands_are_listed_once_with_their_kinds_in_order_of_use():
    formula = parse("e[m, n] + d * acc + c[()] * b[m] + a[n] + d")
    kinds = {"e": "element", "d": "scalar", "c": "device_scalar", "b": "row", "a": "column"}
    assert formula.operands == tuple(kinds.items())
    assert formula.arrays == ("e", "c", "b", "a")


@pytest.mark.parametrize(
    ("source", "sums", "parts"), [("silu(acc)", 1, 1), ("silu(gate) * up", 2, 2), ("acc[2 * n] * acc[1 + n * 2]", 2, 1)]
)
def test_an_output_may_take_two_columns_of_b(source, sums, parts):
    assert (parse(source).sums, parse(source).b_parts) == (sums, parts)


@pytest.mark.parametrize(
    ("source", "canonical"),
    [
        ("  gelu( (acc)+bias[ n ] )\n", "gelu(acc + bias[n])"),
        ("acc*2.0+c[(m,n)]", "acc * 2 + c[m, n]"),
        ("+acc * 5e-1", "acc * 0.5"),
        ("(acc - x) - y", "acc - x - y"),
        ("leaky_relu(acc)", "leaky_relu(acc, 0.01)"),
    ],
)
def test_spellings_of_one_tree_are_equal(source, canonical):
    assert parse(source) == parse(canonical)
    assert parse(source).text == canonical


@pytest.mark.parametrize(
    ("one", "other"),
    [("acc + x + y", "acc + (x + y)"), ("acc + x", "x + acc"), ("acc + x[n]", "acc + x[m]"), ("-acc**2", "(-acc)**2")],
)
def test_different_trees_have_different_texts(one, other):
    assert parse(one).text != parse(other).text


@pytest.mark.parametrize(
    ("term", "scale"),
    [("beta * c[m, n]", "beta"), ("c[m, n] * (1 - s[()])", "1 - s[()]"), ("x[n] * c[m, n]", None), ("2 * x[n]", None)],
)
def test_only_a_scalar_can_switch_off_a_matrix_operand(term, scale):
    formula = parse(f"acc + {term}")
    found = formula.scale_of(formula.tree.args[1])
    assert (found and str(found[0])) == scale


def balanced(terms):
    half = len(terms) // 2
    return f"({balanced(terms[:half])}+{balanced(terms[half:])})" if half else terms[0]


REFUSED = [
    ("", "is not an expression"),
    ("acc +", "is not an expression"),
    ("acc; acc", "only the last statement"),
    ("acc\n+ 1", "on one line"),
    ("# acc", "is not an expression"),
    ("acc^2", "x ** 2"),
    ("acc // 2", "'//' takes an integer"),
    ("acc.real", "no modules or methods"),
    ("torch.tanh(acc)", "by its name alone"),
    ("acc if x else 0", "Write where(condition, a, b)"),
    ("if x: acc", "write where(condition, a, b)"),
    ("acc > 0 and x > 0", "no 'and'"),
    ("(acc > 0) | (x > 0)", "for either"),
    ("y = acc; y += 1; y", "assigned once"),
    ("acc + c[m][n]", "one pair of brackets"),
    ("0 < acc < 1", "single comparisons"),
    ("acc + True", "Write 1 or 0"),
    ("acc + 1j", "only numbers"),
    ("clamp(acc, low=0, high=1)", "Give them in order"),
    ("max(*acc, 1)", "only numbers"),
    ("__import__(acc)", "unknown function"),
    ("sigmod(acc)", "Did you mean 'sigmoid'?"),
    ("clamp(acc, 1)", "takes 3 arguments, not 2"),
    ("acc + x[k]", "unknown index"),
    ("acc + x[m * n]", "Write x[n], x[m], x[m, n] or x[()]"),
    ("acc + x[0.5]", "unknown index"),
    ("acc + x[n] + x[m]", "Use two names"),
    ("acc + out[m, n]", "'out' is reserved"),
    ("acc + relu", "'relu' is reserved"),
    ("acc[m, n]", "'acc' is reserved"),
    ("bias[n]", "must use either 'acc'"),
    ("silu(gate)", "both 'gate' and 'up'"),
    ("acc + gate * up", "either 'acc'"),
    ("acc * 1e39", "too large for fp32"),
    ("acc * " + "9" * 400, "too large for fp32"),
    ("acc + " + "x" * 2000, "limit is 2,000"),
    ("acc+" + "x" * 1996, "limit is 2,000"),
    ("-" * 1900 + "acc", "limit of 128 terms"),
    ("relu(" * 128 + "acc" + ")" * 128, "limit of 128 terms"),
    (balanced(["acc"] * 65), "limit is 128"),
    (balanced(["acc", *(f"x{i}" for i in range(17))]), "limit is 16"),
]


@pytest.mark.parametrize(("source", "cause"), REFUSED, ids=[source[:24] for source, _ in REFUSED])
def test_anything_outside_the_language_is_refused_with_the_cause(source, cause):
    with pytest.raises(runtime.ArgumentError, match=re.escape(cause)):
        parse(source)


@pytest.mark.parametrize("a", [-2.5, 0, 3])
@pytest.mark.parametrize("b", [-1, 2])
def test_the_advice_for_logic_means_what_python_does(a, b):
    with pytest.raises(runtime.ArgumentError) as caught:
        parse("acc and x")
    advised = re.search(r"write (.*) for both, (.*) for either, and (.*) for the opposite", str(caught.value)).groups()
    for source, expected in zip(advised, (a > 0 and b > 0, a > 0 or b > 0, not a > 0), strict=True):
        formula, one = parse(f"acc * ({source})"), numpy.ones((1, 1))
        assert reference.gemm(one, one, formula, {"a": a, "b": b}, "fp32").value.item() == expected


expressions = st.recursive(
    st.sampled_from(["acc", "s", "d[()]", "x[n]", "y[m]", "c[m, n]", "0", "3", "0.1", "1e-30", "1e30"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "**", "<", ">=", "!="]), inner),
        st.builds("(-{})".format, inner),
        st.builds("max({}, {})".format, inner, inner),
    ),
    max_leaves=10,
)


def python_tree(source):
    """Python's own reading, with every number as a float."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.value = float(node.value)
    return ast.dump(tree)


@settings(max_examples=300)
@given(expressions)
def test_the_canonical_text_means_what_was_written(source):
    formula = parse(f"acc + {source}")
    assert parse(formula.text) == formula
    assert python_tree(formula.text) == python_tree(f"acc + {source}")


tokens = st.sampled_from([*"()[],.+-*/<>=! 1ejxmn", "acc", "gate", "min", "**", " if ", " not ", " for ", "lambda"])


@settings(max_examples=400)
@given(st.text(max_size=8) | st.lists(tokens, max_size=10).map("".join))
def test_any_text_is_parsed_or_refused_with_our_own_error(text):
    try:
        formula = parse(f"acc{text}")
    except runtime.ArgumentError:
        return
    assert parse(formula.text) == formula


@pytest.mark.parametrize("source", ["acc" + " + 1" * 63, "acc" + " * 2 / 2" * 31, "abs(" * 127 + "acc" + ")" * 127])
def test_an_expression_within_the_limit_of_terms_may_have_any_depth(source):
    assert parse(source).text == source
    assert source.count("+") == render(design(epilogue=source)).source.count(b" + 1.0f")
