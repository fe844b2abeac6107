"""The JSON Schema that editors check a config against."""

import json

import pytest
from ruamel.yaml import YAML

from ..support.helpers import ROOT
from .configs import kernel

jsonschema = pytest.importorskip("jsonschema")


@pytest.fixture
def accepts(command):
    schema = json.loads(command("schema").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(YAML(typ="safe", pure=True).load(text))


@pytest.mark.parametrize("file", ["tiles.yaml", "templates/starter.yaml"])
def test_the_schema_accepts_our_own_configs(accepts, file):
    assert accepts((ROOT / file).read_text())


def test_the_schema_accepts_anchors_and_a_swept_dtype(accepts):
    assert accepts("x-base: &base {op: gemm}\nkernels: [{<<: *base, name: k, sweep: {dtype: [fp16, bf16]}}]")


@pytest.mark.parametrize(
    "line",
    [
        "stagse: 4",
        "stages: true",
        "tile: [128, 256]",
        "layout: {a: rwo}",
        "sweep: {tiel: [64x64x64]}",
        "sweep: {stages: [often]}",
        "shapes: [{m: 1, n: 2, kk: 3}]",
    ],
)
def test_the_schema_rejects_a_typo(accepts, line):
    assert accepts(kernel())
    assert not accepts(kernel(line))


@pytest.mark.parametrize("entry", ["{name: k, op: gemm, sweep: {stages: [2]}}", "{name: my-k, op: gemm, dtype: bf16}"])
def test_the_schema_rejects_a_missing_dtype_and_a_bad_name(accepts, entry):
    assert not accepts(f"kernels: [{entry}]")
