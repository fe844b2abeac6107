"""How a config may be spelled and saved, and what is said about one that is malformed."""

import codecs
import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from codegen.emit import bundle_files
from codegen.errors import ConfigError
from codegen.ops.gemm import config as gemm

from .configs import kernel

KEYS = ("tile: [128, 128, 64]", "stages: 3", "pingpong: true", "epilogue: relu(acc + bias[n])")
PLAIN = "version: 1\n" + kernel(*KEYS)
MERGED = """
x-common: &common {op: gemm, dtype: fp16, stages: 2, tile: 128x128x64}
x-first: &first {stages: 3}
kernels:
  - <<: [*first, *common]
    name: k
    dtype: bf16
    pingpong: true
    epilogue: relu(acc + bias[n])
"""
AS_JSON = {"name": "k", "op": "gemm", "dtype": "bf16", "tile": [128, 128, 64], "stages": 3, "pingpong": True}
SPELLINGS = {
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "UTF-16": PLAIN.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "UTF-16, unmarked": PLAIN.encode("utf-16-le"),
    "no-break spaces": PLAIN.replace(" ", "\N{NO-BREAK SPACE}"),
    "document markers": f"---\n{PLAIN}...\n",
    "JSON": json.dumps({"kernels": [AS_JSON | {"epilogue": "relu(acc+bias[n])"}]}),
    "anchors": MERGED,
    "BF16": PLAIN.replace("bf16", "BF16"),
    "torch's dtype": PLAIN.replace("bf16", "torch.bfloat16"),
    "a dtype each": PLAIN.replace("bf16", "{a: bfloat16, b: bf16, out: bf16}"),
    "spaced tile": PLAIN.replace("[128, 128, 64]", "128 x 128 x 64"),
    "Python's tuple": PLAIN.replace("[128, 128, 64]", "(128, 128, 64)"),
    "quoted number": PLAIN.replace("stages: 3", "stages: '3'"),
    "yes": PLAIN.replace("true", "Yes"),
    "folded epilogue": PLAIN.replace("relu(acc + ", ">\n      relu((acc) +\n      "),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_gives_the_same_bundle(load, spelling):
    assert bundle_files(load(SPELLINGS[spelling]).designs) == bundle_files(load(PLAIN).designs)


MALFORMED = [
    (kernel("stages: 3", "stages: 4"), 6, "'stages' is given twice; it is first on line 5"),
    (kernel() + "  - {name: k, op: gemm, dtype: fp16}", 5, "'k' is already a kernel's name, on line 2"),
    (kernel() + "  - {name: K, op: gemm, dtype: fp16}", 5, "'K' is already a kernel's name, on line 2"),
    (kernel(name="repack_sm_90a"), 2, "is the name of a helper kernel"),
    (kernel("stagse: 4"), 5, "kernel 'k': stagse: unknown key. Did you mean 'stages'?"),
    (kernel().replace("dtype", "dtpye"), 4, "Did you mean 'dtype'?"),
    (kernel().replace("kernels", "kernel"), 1, "Did you mean 'kernels'?"),
    (kernel("shapes:", "- m: 1", "  n: 2", "  kk: 3"), 8, "shapes.kk: unknown key. Did you mean 'k'?"),
    (kernel("stages: true"), 5, "stages: expected a whole number or 'auto', not true"),
    (kernel("stages: 2.5"), 5, "stages: expected a whole number"),
    (kernel("tile: [128, 256]"), 5, "tile: expected 3 numbers"),
    (kernel("tile: [128, 0, 64]"), 5, "tile: expected a whole number from 1"),
    (kernel("pingpong: maybe"), 5, "pingpong: expected true or false"),
    (kernel("layout: {a: rwo}"), 5, "Did you mean 'row'?"),
    (kernel("epilogue: gleu(acc)"), 5, "line 1, column 1: unknown function 'gleu'. Did you mean 'gelu'?"),
    (kernel(dtype="bf61"), 4, "Did you mean 'bf16'?"),
    (kernel().replace("gemm", "gem"), 3, "Did you mean 'gemm'?"),
    (kernel().replace("gemm", "conv1d"), 3, "run on kernels of conv2d"),
    (kernel().replace("gemm", "MoE"), 3, "run on kernels of moe_gemm"),
    (kernel("head_dim: 64", "window: 128").replace("gemm", "attention"), 6, "window: each call chooses this"),
    ("kernels:\n  - {name: k, op: gemm, dtype: bf16, epilogue: gelu(acc + bias[n])}", 2, "needs quotes"),
    (kernel().replace("gemm", ""), 3, "op: there is no value"),
    ("kernels:\n  - {name: k, op: gemm}", 2, "dtype: this key is required"),
    ("version: 99\n" + kernel(), 1, "reads version 1, not 99"),
    ("kernels: []", 1, "the list is empty"),
    ("kernels:\n  - linear", 2, "expected a kernel"),
    ("- name: k", 1, "expected a mapping with 'kernels'"),
    ("", 1, "the file is empty"),
    ("# nothing yet\n", 1, "the file is empty"),
    (kernel().replace("    op", "\top"), 3, "tab"),
    (f"```yaml\n{kernel()}```", 1, "Markdown fence"),
    (kernel("tile: [128, 256, 64", "stages: 3"), 6, "began on line 5"),
    (f"{kernel()}---\n{kernel()}", 6, "a second document"),
    (kernel("tile: *big"), 5, "*big has no anchor"),
    (kernel("tile: !!python/tuple [128, 256, 64]"), 5, "tags such as"),
    (kernel(r'epilogue: "\U99999999"'), 5, "not YAML"),
    (kernel("stages: \0"), 5, "not YAML"),
    (kernel("# caf\xe9").encode("latin-1"), 5, "Save the file as UTF-8"),
]


@pytest.mark.parametrize(("text", "line", "cause"), MALFORMED, ids=[cause for *_, cause in MALFORMED])
def test_a_malformed_config_is_refused_with_its_line(refusal, text, line, cause):
    message = refusal(text)
    assert message.startswith(f"tiles.yaml:{line}: ")
    assert cause in message


@pytest.mark.parametrize("key", ["name", "epilogue"])
@pytest.mark.parametrize(
    "text", ["acc; }", "acc */ x", "acc\nacc", "../x", "{{ 2+3 }}", "__import__", "__import__('os').mkdir('made')"]
)
def test_code_in_a_name_or_epilogue_is_refused_and_nothing_is_written(command, here, key, text):
    entry = {"name": "k", "op": "gemm", "dtype": "bf16", key: text}
    (here / "tiles.yaml").write_text(json.dumps({"kernels": [entry]}))
    status, _, message = command("emit")
    assert status == 2
    assert f": {key}: " in message
    assert [path.name for path in here.parent.rglob("*") if path != here] == ["tiles.yaml"]


@contextlib.contextmanager
def only_placed_errors():
    try:
        yield
    except ConfigError as error:
        message = str(error)
    else:
        return
    assert message.split(":")[1].isdigit(), message


reuses_its_folder = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
words = st.sampled_from(["auto", "bf16", "fp32", "row", "acc", "8x1", "128x256x256", "a", "b", "out", "m", "n", "k"])
numbers = st.sampled_from([-1, 0, 1, 2, 4, 8, 64, 128, 256, 2**31 - 1, 10**30])
values = st.recursive(
    st.none() | st.booleans() | numbers | words | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
keys = st.sampled_from(list(gemm.Config.model_fields))


@reuses_its_folder
@given(st.dictionaries(keys, values, max_size=2), st.dictionaries(keys, st.lists(values, max_size=2), max_size=1))
def test_any_value_of_any_key_is_read_or_refused_with_a_line(load, changes, sweep):
    entry = {"name": "k", "op": "gemm", "dtype": "bf16", "sweep": sweep, **changes}
    with only_placed_errors():
        assert bundle_files(load(json.dumps({"kernels": [entry]})).designs)


@reuses_its_folder
@given(
    st.integers(0, len(MERGED)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text("[]{}&*!|>'\"%@`#,:-?<\\ \t\r\n1a", max_size=5).map(str.encode),
)
def test_any_damage_to_the_text_is_read_or_refused_with_a_line(load, start, length, insert):
    with only_placed_errors():
        assert load(MERGED.encode()[:start] + insert + MERGED.encode()[start + length :]).designs
