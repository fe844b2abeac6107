"""A damaged file is either read or refused with one of our own errors, and so is whatever is then done with it."""

import contextlib
import functools
import json
import struct
import time

import numpy
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import runtime
from codegen.config import loader, tuned
from codegen.emit import bundle_files
from codegen.errors import ConfigError
from runtime import QuantizedWeight, epilogue
from runtime.compile import bundle_writer
from runtime.ops.attention.spec import SCORE
from runtime.ops.conv2d.infer import CONV
from runtime.ops.grouped_gemm.infer import GROUPED

from .support import checkpoints
from .support.damage import ODD, REPEAT, changed, paths, spliced
from .support.fake_gpu import Array
from .support.helpers import design


def examples(count):
    return settings(max_examples=count, suppress_health_check=[HealthCheck.function_scoped_fixture])


def encoded(document):
    return json.dumps(document).encode()


def damaged(document, encode=encoded):
    """The bytes of a file with one node changed, or with a few bytes changed."""
    nodes = st.builds(functools.partial(changed, document), st.sampled_from(paths(document)), st.sampled_from(ODD))
    data = encode(document)
    runs = st.builds(spliced, st.just(data), st.integers(0, len(data)), st.integers(0, 3), st.binary(max_size=3))
    return nodes.map(encode) | runs


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "tiles.yaml").write_bytes(data)
        return loader.load(tmp_path / "tiles.yaml")

    return load


def config(top=(), **keys):
    return {**dict(top), "kernels": [{"name": "k", "op": "gemm", "dtype": "bf16", **keys}]}


def function(**keys):
    return {"functions": {"f": {"args": ["x", "y"], "cuda": "x * y", "reference": "x * y", **keys}}}


IMAGE = {"height": 8, "width": 8, "channels": 8, "filters": 8, "size": 3, "groups": 8}
CONFIGS = {
    "top": config({"version": 1, "arch": "sm_90a", "tuning": "tuned.json", **function()}, epilogue="f(acc, b[n])"),
    "quantized": config(dtype={"a": "bf16", "b": "int4"}, group_size=64, tile=[16, 128, 128], warps=[1, 4]),
    "attention": config(op="attention", head_dim=64, causal=True, tile=[64, 128], stages=2, score="s + a[h]"),
    "conv2d": config(op="conv2d", depthwise=True, shapes=[IMAGE]),
    "moe_gemm": config(op="moe_gemm", dtype="e4m3", precision="fast", sweep={"tile": [[128, 128, 128]]}),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_damaged_config_is_emitted_or_refused_by_name(load, tmp_path, case):
    assert load(encoded(CONFIGS[case])).designs

    @examples(60)
    @given(damaged(CONFIGS[case]))
    def check(data):
        try:
            outcome = bundle_files(load(data).designs)
        except ConfigError as error:
            outcome = str(error)
        assert outcome.startswith(str(tmp_path)) if isinstance(outcome, str) else "manifest.json" in outcome

    check()


@pytest.mark.parametrize(
    ("document", "text"),
    [
        (config(function(cuda="x\ud800"), epilogue="f(acc, 2)"), r":1: the escape '\\ud800' is not"),
        (config({"tuning": "a\0b"}), r":1: the escape '\\x00' is not"),
        (config({"tuning": "."}), "cannot be read: Is a directory"),
        (config(function(reference="x"), epilogue="f(acc, b[n])"), r"epilogue: 'b\[n\]' is only an argument"),
        (config(bits=4), "bits: unknown key. Choose from: .* group_size"),
    ],
)
def test_a_mistake_in_a_config_is_named(load, document, text):
    with pytest.raises(ConfigError, match=text):
        load(encoded(document))


def test_comments_that_never_end_are_read_quickly(load):
    designs = load(encoded(config(function(cuda="x" + "/* " * 20_000), epilogue="f(acc, 2)"))).designs
    start = time.process_time()
    assert b"return x;" in bundle_files(designs)["k.cu"]
    assert time.process_time() - start < 1


def test_a_path_with_a_null_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is not a path"):
        loader.load(tmp_path / "a\0b")
    with pytest.raises(runtime.BundleError, match="is not a path"):
        runtime.load(tmp_path / "a\0b")


LEAVES = ["acc", "gate", "s", "i", "inf", "e", "x", "x[n]", "y[e, n]", "y[h]", "z[b, i, j]", "z[()]", "0", "1e39"]
FORMS = ["{} + {}", "{} ** -{}", "({}) * ({})", "({} < {})", "leaky_relu({}, {})", "relu({}, {})", "{}[{}]"]
expressions = st.recursive(
    st.sampled_from(LEAVES), lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=5
)


@examples(300)
@given(st.sampled_from([CONV, GROUPED, SCORE]), expressions)
def test_what_a_dialect_accepts_is_read_back_from_a_manifest_unchanged(dialect, source):
    try:
        formula = epilogue.parse(f"{dialect.terms[0]} + {source}", dialect)
    except runtime.ArgumentError:
        return
    assert epilogue.parse(formula.text, dialect if dialect is SCORE else epilogue.ANY) == formula


X, W = Array(10, 64), Array(4, 64, 32)
CALLS = {  # a kernel's keys, its arrays and the shape of its result
    "gemm": ({}, (Array(100, 4097), Array(256, 4097).T), (100, 256)),
    "attention": ({"head_dim": 64}, (Array(2, 6, 10, 64), Array(2, 2, 99, 64), Array(2, 2, 99, 64)), (2, 6, 10, 64)),
    "conv2d": ({}, (Array(2, 9, 9, 3), Array(8, 3, 3, 3)), (2, 7, 7, 8)),
    "grouped_gemm": ({}, (X, W, Array(4, dtype="int32")), (10, 32)),
    "moe_gemm": ({}, (X, W, Array(10, 2, dtype="int32")), (10, 2, 32)),
}


@pytest.mark.parametrize("op", CALLS)
def test_a_damaged_manifest_serves_a_call_or_refuses_it(fake_gpu, tmp_path, op):
    keys, arrays, shape = CALLS[op]
    bundle_writer.write(tmp_path, files := bundle_files([design("k", op, **keys)]))
    assert runtime.load(tmp_path)["k"](*arrays).shape == shape

    @examples(60)
    @given(damaged(json.loads(files["manifest.json"])))
    def check(data):
        (tmp_path / "manifest.json").write_bytes(data)
        with contextlib.suppress(runtime.Error):
            library = runtime.load(tmp_path)
            assert library.plan(op, *arrays).kernel == "k"
            assert library["k"](*arrays).shape == shape

    check()


WINNER = {"kernel": "k", "shape": {"m": 1}, "keys": {"tile": [64, 64, 64]}, "schedule": "split_k", "splits": 2}
WINNER |= {"sizes": [1, 8, 512, 1], "us": 1.0, "default_us": 2.0}
TUNING = {"format": "cutlass-codegen tuning", "version": 1, "gpus": {"Fake": [WINNER]}}
TUNED_CONFIG = encoded(config({"tuning": "tuned.json"}))


@examples(100)
@given(damaged(TUNING))
def test_a_tuning_that_is_accepted_makes_a_bundle_that_works(fake_gpu, load, tmp_path, data):
    (tmp_path / "tuned.json").write_bytes(data)
    with contextlib.suppress(ConfigError):
        bundle_writer.write(tmp_path / "bundle", bundle_files(load(TUNED_CONFIG).designs))
        assert runtime.load(tmp_path / "bundle").gemm(Array(1, 512), Array(8, 512).T).shape == (1, 8)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (encoded(changed(TUNING, ("gpus", "Fake", 0), REPEAT)), r"'k' has 2 winners for .*\[1, 8, 512, 1\] on 'Fake'"),
        (encoded(TUNING).replace(b'"Fake"', b'"Fake": [], "Fake"'), "'Fake' is given 2 times"),
        (encoded(changed(TUNING, ("gpus", "Fake", 0, "sizes", 0), 10**400)), "Fake.0.sizes.0"),
    ],
    ids=["two winners", "a GPU twice", "a huge size"],
)
def test_a_tuning_that_cannot_be_followed_is_refused(load, tmp_path, data, text):
    (tmp_path / "tuned.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"tuned.json: .*{text}"):
        load(TUNED_CONFIG)


def test_winners_may_share_any_two_of_gpu_kernel_and_sizes(tmp_path):
    gpus = {"Fake": [WINNER, WINNER | {"kernel": "other"}, WINNER | {"sizes": [2, 8, 512, 1]}], "Other": [WINNER]}
    (tmp_path / "tuned.json").write_bytes(encoded(TUNING | {"gpus": gpus}))
    assert [len(entries) for entries in tuned.read(tmp_path / "tuned.json").values()] == [3, 1]


@pytest.fixture
def weight_file(tmp_path):
    """The header of a file, with its own JSON opened out, and the function that makes a file of such a header."""
    codes, zeros, scales, groups, _ = checkpoints.layer(75, 5, 4, 32, shuffled=True)
    QuantizedWeight.from_codes(codes, scales, zeros=zeros, g_idx=groups, group_size=32).save(tmp_path / "weight")
    data = (tmp_path / "weight").read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    # safetensors writes the metadata in a random order, and the examples must be the same in every run.
    metadata = header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    metadata["weights"] = json.loads(metadata["weights"])

    def encode(header):
        if isinstance(metadata := header.get("__metadata__"), dict) and "weights" in metadata:
            header = changed(header, ("__metadata__", "weights"), json.dumps(metadata["weights"]))
        return struct.pack("<Q", len(text := encoded(header))) + text + data[end:]

    return header, encode


def test_a_damaged_weight_file_gives_finite_factors_or_is_refused(tmp_path, weight_file):
    header, encode = weight_file
    (tmp_path / "it").write_bytes(encode(header))
    assert QuantizedWeight.load(tmp_path / "it", library="numpy").shape == (75, 5)

    @examples(300)
    @given(damaged(header, encode))
    def check(data):
        (tmp_path / "it").write_bytes(data)
        with contextlib.suppress(runtime.WeightFileError):
            for weight in runtime.load_weights(tmp_path / "it", library="numpy").values():
                assert weight.codes().shape == (75, 5)
                assert numpy.isfinite(weight.scales).all()

    check()


@pytest.mark.parametrize(
    ("path", "change", "text"),
    [
        (("weight.scales",), {"dtype": "F8_E4M3", "shape": [3, 10]}, "weight.scales is F8_E4M3"),
        (("__metadata__", "weights", "weight"), {"has": ["codes", "scales", "g_idx"]}, "holds weight.zeros"),
    ],
)
def test_a_weight_file_with_a_foreign_dtype_or_an_unlisted_tensor_is_refused(tmp_path, weight_file, path, change, text):
    header, encode = weight_file
    (tmp_path / "it").write_bytes(encode(changed(header, path, functools.reduce(dict.get, path, header) | change)))
    with pytest.raises(runtime.WeightFileError, match=text):
        runtime.load_weights(tmp_path / "it", library="numpy")
