"""The examples in the README and the docs."""

import re
import shlex
import subprocess
import sys

import pytest

from codegen.config import loader

from .support.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language, pages=PAGES):
    return [
        pytest.param(block, id=f"{page.stem}-{index}")
        for page in pages
        for index, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


def codegen(folder, *arguments):
    child = subprocess.run([sys.executable, "-m", "codegen", *arguments], cwd=folder, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def need_weights(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except OSError:
        pytest.skip(f"{model} is not cached, and cannot be downloaded")


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_config_is_accepted(text, tmp_path):
    (tmp_path / "tiles.yaml").write_text(text)
    assert loader.load(tmp_path / "tiles.yaml").designs


@pytest.mark.parametrize("text", examples("sh", PAGES[1:]))
def test_commands_succeed(text, tmp_path):
    for line in text.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "codegen"
        assert codegen(tmp_path, *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("source", examples("python"))
def test_python_runs(source, tmp_path):
    codegen(tmp_path, "emit", "--config", ROOT / "tiles.yaml")
    assert run_python(source + "torch.cuda.synchronize()\nprint('finished')", cwd=tmp_path).endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "package", "lines"),
    [("vision", "torchvision", 4), ("experts", "transformers", 2), ("adapters", "torch", 1)],
)
def test_an_example_runs(name, package, lines):
    pytest.importorskip(package)
    assert len(subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py"], text=True).splitlines()) == lines


@pytest.mark.gpu
def test_a_pretrained_model_survives_quantization():
    pytest.importorskip("transformers")
    need_weights("HuggingFaceTB/SmolLM2-135M-Instruct")
    lines = subprocess.check_output([sys.executable, ROOT / "examples/quantize.py"], text=True).splitlines()
    plain, eight, four = map(float, re.findall(r"perplexity ([\d.]+)", "\n".join(lines)))
    assert eight == pytest.approx(plain, rel=0.02)
    assert plain < four < 2 * plain


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "package", "arguments", "limits"),
    [("llama", "transformers", ["--layers", "2"], [0.03, 0.5, 0.03] * 3), ("resnet", "timm", [], [0.01])],
)
def test_a_model_from_a_bundle_agrees_with_torch(tmp_path, name, package, arguments, limits):
    pytest.importorskip(package)
    if name == "resnet":
        need_weights("timm/resnet18.a1_in1k")
    codegen(tmp_path, "emit", "--config", ROOT / "examples/models.yaml", "--out", "models")
    codegen(tmp_path, "build", "models")
    output = subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py", *arguments], cwd=tmp_path, text=True
    )
    errors = map(float, re.findall(r"off by (\S+)", output))
    assert all(error < limit for error, limit in zip(errors, limits, strict=True))


@pytest.mark.gpu
def test_a_layer_of_gpt_oss_agrees_with_transformers():
    pytest.importorskip("transformers")
    output = subprocess.check_output([sys.executable, ROOT / "examples/gpt_oss.py"], text=True)
    same, error = map(float, re.search(r"(\d+)%.*off by (\S+)", output).groups())
    assert same > 85
    assert error < 0.03


@pytest.mark.gpu
def test_a_layer_of_deepseek_agrees_with_transformers():
    pytest.importorskip("transformers")
    output = subprocess.check_output([sys.executable, ROOT / "examples/deepseek.py", "--experts=32"], text=True)
    assert float(re.search(r"off by (\S+)", output)[1]) < 0.08  # four products in a row round their inputs to e4m3


@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.stem)
def test_an_example_config_is_accepted(config):
    assert loader.load(config).skipped == []


def test_the_walkthrough_quotes_what_explain_prints(tmp_path):
    page = [ROOT / "docs" / "walkthrough.md"]
    for config, quoted in zip(examples("yaml", page), examples("text", page), strict=True):
        (tmp_path / "tiles.yaml").write_text(config.values[0])
        assert quoted.values[0] in codegen(tmp_path, "explain", "qkv", "--shape", "16x6144x4096")
