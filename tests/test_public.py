"""What programs, scripts and configs may rely on. `public.txt` lists it, and a release may only add to it."""

import importlib.resources
import inspect
import pkgutil
import typing
from inspect import Parameter

import pytest
import typer

import runtime
from codegen import cli
from codegen.config import loader
from codegen.config.functions import Function
from codegen.ops import ALIASES, OPERATIONS

from .support.helpers import ROOT

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def each_line_of(section):
    """An indented line continues the one above."""
    text = (ROOT / "tests/public.txt").read_text().replace("\n    ", " ")
    lines = text.split(f"[{section}]\n")[1].split("\n\n")[0].splitlines()
    pairs = [line.split(": ", 1) for line in lines if not line.startswith("#")]
    return pytest.mark.parametrize(("name", "pinned"), pairs, ids=[name for name, _ in pairs])


def find(name):
    if name.startswith("runtime.torch"):
        pytest.importorskip("torch")
    return pkgutil.resolve_name(name)


def signature(text):
    return inspect.signature(eval(f"lambda {text}: None"))


def broken_parameters(old, new):
    """Those that are gone, changed or moved, or are new and required."""

    def described(signature):
        return {
            name: (x.kind, repr(x.default), x.kind in POSITIONAL and place)
            for place, (name, x) in enumerate(signature.parameters.items())
        }

    before, after = described(old), described(new)
    required = [x.name for x in new.parameters.values() if x.default is x.empty and x.kind not in VARIADIC]
    return [name for name in before if after.get(name) != before[name]] + [x for x in required if x not in before]


def broken_words(pinned, words):
    """Those that are gone, or are newly required, which '!' marks."""
    before = pinned.split()
    gone = [x for x in before if x not in words and x.removesuffix("!") not in words]
    return gone + [x for x in words if x.endswith("!") and x not in before]


@each_line_of("exports")
def test_a_package_keeps_its_exports(name, pinned):
    package = find(name)
    assert broken_words(pinned, [x for x in package.__all__ if hasattr(package, x)]) == []


@each_line_of("signatures")
def test_a_function_takes_the_calls_that_it_took(name, pinned):
    assert broken_parameters(signature(pinned), inspect.signature(find(name))) == []


@each_line_of("bases")
def test_an_error_is_caught_by_what_caught_it(name, pinned):
    assert broken_words(pinned, [base.__name__ for base in find(name).__mro__]) == []


@each_line_of("attributes")
def test_a_class_keeps_its_attributes(name, pinned):
    kind = find(name)
    properties = [key for key, _ in inspect.getmembers(kind, inspect.isdatadescriptor)]
    assert broken_words(pinned, [*properties, *typing.get_type_hints(kind)]) == []


@each_line_of("results")
def test_a_result_keeps_its_fields(name, pinned):
    assert broken_words(pinned, [*typing.get_type_hints(typing.get_type_hints(find(name))["return"])]) == []


def test_a_compile_error_keeps_its_log():
    assert runtime.CompileError("message", log="all of it").log == "all of it"


def spellings(command):
    for place, argument in enumerate(x for x in command.params if x.param_type_name == "argument"):
        yield f"{place}:{argument.name}" + ("!" if argument.required else f"={argument.default or ''}")
    for option in (x for x in command.params if x.param_type_name == "option"):
        default = "" if option.default is None else option.default
        value = "" if option.is_flag else f"={default}" + "..." * option.multiple
        yield from (flag + value + "!" * option.required for flag in (*option.opts, *option.secondary_opts))


@each_line_of("commands")
def test_a_command_keeps_its_arguments_flags_and_defaults(name, pinned):
    assert broken_words(pinned, ["--help", *spellings(typer.main.get_command(cli.application()).commands[name])]) == []


def config_words():
    def keys(model):
        return [key + "!" * field.is_required() for key, field in model.model_fields.items()]

    words = {"file": keys(loader.File), "functions": keys(Function), "op": [*OPERATIONS, *ALIASES]}
    for op, operation in OPERATIONS.items():
        words |= {op: keys(operation.config), f"{op}.shapes": keys(operation.shapes)}
        words[f"{op}.sweep"] = operation.config.SWEEPABLE
    return words


@each_line_of("config")
def test_a_config_keeps_its_keys(name, pinned):
    assert broken_words(pinned, config_words()[name]) == []


@pytest.mark.parametrize("package", ["runtime", "codegen"])
def test_a_package_is_marked_as_typed(package):
    assert (importlib.resources.files(package) / "py.typed").is_file()


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a, b=1, x=0, *, y=0, c=2, **more", []),
        ("a, b=1", ["c"]),
        ("a, x=0, b=1, *, c=2", ["b"]),
        ("a, b=True, *, c=2", ["b"]),
        ("a, /, b=1, *, c=2", ["a"]),
        ("a, b=1, *, c=2, x", ["x"]),
    ],
)
def test_only_an_optional_parameter_counts_as_an_addition(new, broken):
    assert broken_parameters(signature("a, b=1, *, c=2"), signature(new)) == broken


@pytest.mark.parametrize(("new", "broken"), [("a b c", []), ("a!", ["b"]), ("a! b c!", ["c!"])])
def test_only_an_optional_word_counts_as_an_addition(new, broken):
    assert broken_words("a! b", new.split()) == broken
