"""Reading and writing manifest.json."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runtime
from codegen.emit import bundle_files
from runtime.core import manifest

from ..support.helpers import design

DESIGN = design(epilogue="acc + bias[n]")
TEXT = bundle_files([DESIGN])["manifest.json"]


def changed(path, value):
    document = place = json.loads(TEXT)
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    return json.dumps(document).encode()


def paths(value):
    steps = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [(step, *rest) for step in steps for rest in [(), *paths(value[step])]]


def test_a_manifest_reads_back_as_it_was_written():
    loaded = manifest.loads(TEXT, "manifest.json")
    assert loaded.kernels[0].launch == DESIGN.kernel.launch
    assert loaded.dumps().encode() == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (changed(["version"], 99), "has format version 99, .* Upgrade"),
        (changed(["kernels", 0, "launch", "block"], "384"), "launch: block is damaged"),
        (changed(["kernels", 0, "launch", "parameters", 0, "swizzle"], 48), "swizzle is damaged"),
        (changed(["kernels", 0, "name"], "other"), "'other' has no source"),
        (TEXT[:100], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"name": "my web app"}', "not the manifest of a cutlass-codegen bundle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_or_damaged_manifest_is_refused_by_name(tmp_path, data, cause):
    (tmp_path / "manifest.json").write_bytes(data)
    with pytest.raises(runtime.BundleError, match=f"manifest.json.*{cause}"):
        runtime.load(tmp_path)


@pytest.mark.parametrize("file", ["../x.cu", "/x.cu", "include/../../x.cuh", "notes.txt"])
def test_a_manifest_cannot_claim_a_file_outside_the_bundle(file):
    with pytest.raises(runtime.BundleError, match="is not a path inside a bundle"):
        manifest.loads(changed(["files", file], "0"), "manifest.json")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(paths(json.loads(TEXT))), values)
def test_any_damage_is_read_or_refused_with_our_own_error(path, value):
    try:
        text = manifest.loads(changed(path, value), "manifest.json").dumps()
    except runtime.BundleError:
        return
    assert manifest.loads(text.encode(), "manifest.json").dumps() == text
